"""Everything that is trained or checkpointed.

`ModelPlan` (plan.py) checks a run's models and builds them. A `Learner` (learner.py) owns one trainable set of weights
with its optimizer, reference, teachers and critic. Each thing that a checkpoint holds is a `Stateful` in the Learner's
`parts`. This folder may use weights/, models/, text/, schedule/ and the folders below those.
"""
