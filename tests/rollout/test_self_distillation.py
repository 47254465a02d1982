"""The teacher's longer prompt."""

from megatron_rl.data.formats import Prompt
from megatron_rl.rewards.inputs import RewardInput
from megatron_rl.rollout.episodes import Episode
from megatron_rl.rollout.self_distillation import SelfDistillation
from megatron_rl.text.conversation import Conversation
from megatron_rl.training.prepare import prepare_run
from megatron_rl.types.samples import as_sample
from megatron_rl.types.sampling import Distribution


def test_what_the_self_distillation_teacher_reads():
    encoder = prepare_run("quickstart", ["rl.chat_template=false", "rl.system_prompt=null"]).data.encoder
    options = SelfDistillation(
        template="{x} {question}|{solution}|{feedback}",
        solution_template="S {solution}",
        feedback_template="F {feedback}",
    )

    def read(*members, seq_length=99):
        prompt = Prompt(Conversation("Q {solution}"), [1], {}, None, "")
        group = []
        for index, (reward, text, feedback) in enumerate(members):
            episode = Episode(prompt=prompt, index=index, seed=(), distribution=Distribution(), reward=reward)
            episode.samples = [as_sample({"tokens": [1, 2], "reward": reward}, "")]
            episode.reward_input = RewardInput(prompt, text, [2], feedback=feedback)
            group.append(episode)
        taught = options.teach(group, encoder, seq_length)
        return [encoder.tokenizer.decode(s["teacher_prompt_tokens"]) if s["distill_mask"] else None for s in taught]

    assert read((1, "{feedback}", []), (0, "no", ["low"])) == [None, "{x} Q {solution}|S {feedback}|F low"]
    assert read((0, "a", ["low"]), (0, "b", [])) == ["{x} Q {solution}||F low", None]
    assert read((1, "a", []), (1, "b", []), seq_length=5) == [None, None]
