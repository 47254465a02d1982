"""Checks a frozen teacher against the student, the layout and the objective, before any rank starts."""

from collections.abc import Iterable
from dataclasses import dataclass

from megatron_rl.base.errors import InputError, require
from megatron_rl.learner.teachers.options import NamedTeacher, teacher_key
from megatron_rl.models import parallelism
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import ModelSpec
from megatron_rl.objectives.inputs import Inputs
from megatron_rl.objectives.terms import Term
from megatron_rl.text.tokenizer import Tokenizer, find_tokenizer, stop_ids, tokenizer_of
from megatron_rl.text.translation.translator import Translator


@dataclass(frozen=True, kw_only=True)
class FrozenTeacher:
    """A teacher that is not trained: in the student's layout, or behind servers."""

    options: NamedTeacher
    key: str  # the config key that errors name
    spec: ModelSpec | None  # None behind servers
    vocab_size: int  # how many ids the student may use with this teacher
    tokenizer: Tokenizer | None = None  # whose ids it reads
    translator: Translator | None = None  # only if those are not the student's

    @property
    def is_live(self) -> bool:
        """Whether it can read the student's own micro-batches."""
        return self.spec is not None and self.translator is None


def plan_teacher(
    a: Arguments, student: ModelSpec, name: str | None, options: NamedTeacher, spec: ModelSpec | None
) -> FrozenTeacher:
    """Refuse a teacher that doesn't fit the layout, or whose tokens can't be matched with the student's."""
    where = teacher_key(name)
    ours = find_tokenizer(a)
    theirs = tokenizer_of(options.hf_model, where, a.trust_remote_code) if options.hf_model else None
    translator = None
    if ours and theirs and not ours.get_vocab().items() <= theirs.get_vocab().items():
        try:
            translator = Translator(ours, theirs, stop_ids(a, student.end_ids, ours))
        except InputError as error:
            raise InputError(
                f"{where}: {options.hf_model} has another tokenizer than the student, and {error} Choose a teacher of "
                "the student's family."
            ) from None
    vocab_size = student.shape.vocab_size
    if spec is None:
        require(theirs or not options.hf_model, f"{where}: {options.hf_model} holds no tokenizer. Name one that does.")
        where = teacher_key(name, "vllm" if options.vllm else "sglang")
        require(ours, f"{where}: its ids can't be checked, since the student has no tokenizer. Set tokenizer_model.")
        if ours and translator is None:  # The server's model may lack the student's spare rows.
            vocab_size = min(vocab_size, len(ours))
    else:
        parallelism.check_shards(a, spec.shape, "the teacher")
        stages = a.pipeline_model_parallel_size * (parallelism.virtual_stages(a, student.shape) or 1)
        require(spec.shape.num_layers >= stages, f"{where}: it has fewer layers than the {stages} pipeline stages.")
        if translator is None:
            vocab_size = _common_ids(student, spec, ours or theirs, where)
    return FrozenTeacher(
        options=options,
        key=where,
        spec=spec,
        tokenizer=theirs if translator else ours,
        translator=translator,
        vocab_size=vocab_size,
    )


def _common_ids(student: ModelSpec, teacher: ModelSpec, tokenizer: Tokenizer | None, where: str) -> int:
    """Count the ids that both models have."""
    if teacher.shape.vocab_size == student.shape.vocab_size:
        return student.shape.vocab_size
    # The two are padded differently, and one model's padding has no counterpart in the other.
    narrowest = min(teacher.shape.vocab_size, student.shape.vocab_size)
    common = len(tokenizer) if tokenizer else narrowest
    require(common <= narrowest, f"{where}: it has {narrowest} embeddings for {common} ids. Choose another.")
    return common


def top_k_to_score(teachers: Iterable[FrozenTeacher], terms: Iterable[Term], inputs: Inputs) -> int:
    """Return how many of its best ids a teacher must give, and refuse an objective that one of them can't serve."""
    terms = list(terms)
    teaching = next((term.teaching for term in terms if term.teaching), None)
    support = teaching.support if teaching else "sampled"
    reads_each_token = "teacher_logprobs" in inputs.passes or any(
        "teacher_logprobs" in term.needs and not term.teaching for term in terms
    )
    for teacher in teachers:
        if teacher.translator:
            require(
                support == "sampled" and not reads_each_token,
                f"{teacher.key}: it has another tokenizer than the student, so the two can be compared only on the "
                "sampled text. Use the loss {distill: {support: sampled, alpha: 1}}, and no jsd advantage.",
            )
        elif teacher.spec is None:
            require(
                support in ("sampled", "teacher_top_k"),
                f"{teacher.key}: a server gives only its best ids and the sampled one, but distill's support is "
                f"{support}. Set that to teacher_top_k or sampled.",
            )
    return teaching.top_k if teaching and support == "teacher_top_k" else 0


def check_temperature(teachers: Iterable[FrozenTeacher], temperature: float) -> None:
    """Refuse a temperature that a teacher's servers would ignore."""
    for teacher in teachers:
        require(
            teacher.spec or temperature == 1,
            f"{teacher.key}: servers score given text at temperature 1 alone, but the student's is {temperature}. Set "
            "the temperature to 1, or load the teacher with hf_model alone.",
        )
