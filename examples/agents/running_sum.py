"""A multi-turn environment of verifiers, which knows nothing of megatron_rl. A second question builds on the first."""

import verifiers.v1 as vf

__all__ = ["RunningSum", "Sums"]


class SumData(vf.TaskData):
    total: int


class Sums(vf.Taskset[vf.Task[SumData], vf.TasksetConfig]):
    def load(self):
        pairs = [(a, b) for a in range(1, 21) for b in range(1, 21)]
        return [vf.Task(SumData(prompt=f"What is {a} + {b}?", total=a + b), self.config.task) for a, b in pairs]


class RunningSum(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as talk:
            answer = await talk.turn()
            if not answer.terminated:
                answer = await talk.turn("Now add 1 to that.")
        is_right = not answer.terminated and str(task.data.total + 1) in answer.last_reply
        talk.trace.record_reward("right", float(is_right))
