"""What training needs a server to return of each token's distribution, and the flags that make it do so."""

from dataclasses import dataclass

from megatron_rl.base.errors import require
from megatron_rl.types.sampling import Distribution

_VLLM_MAX_LOGPROBS = 20
_SGLANG_MAX_KEPT_IDS = 4096


@dataclass(frozen=True, kw_only=True)
class Recording(Distribution):
    """The distribution that training samples from, whose kept ids it needs if it is cut, and its `top_logprobs`."""

    vocab_size: int = 0
    top_logprobs: int = 0

    @property
    def most_kept_ids(self) -> int:
        """The `top_k` to send. Both servers return kept ids only under one, and the vocabulary's size cuts nothing."""
        return min(self.top_k or self.vocab_size, self.vocab_size)

    def vllm_flags(self) -> dict[str, object]:
        flags: dict[str, object] = {"--return-sampling-mask": self.is_cut}
        if self.top_logprobs > _VLLM_MAX_LOGPROBS:
            flags["--max-logprobs"] = self.top_logprobs
        return flags

    def sglang_flags(self) -> dict[str, object]:
        most = min(2 * self.most_kept_ids, self.vocab_size)  # Ties with the last id are kept too.
        return {"--sampling-mask-max-tokens": most} if self.is_cut and most > _SGLANG_MAX_KEPT_IDS else {}

    def check_vllm(self, url: str, *, returns_mask: bool, max_logprobs: int) -> None:
        """Refuse a vLLM that was started without the flags that this needs, or with one that it can't use."""
        require(
            returns_mask or not self.is_cut,
            f"{url}: it returns no kept ids, which top_p and top_k need. Start it with --return-sampling-mask.",
        )
        require(
            self.is_cut or not returns_mask,
            f"{url}: with --return-sampling-mask, it refuses to sample from the whole vocabulary. Start it without "
            "that, or set rl.top_p or rl.top_k.",
        )
        require(
            max_logprobs == -1 or max_logprobs >= self.top_logprobs,
            f"{url}: it returns up to {max_logprobs} log-probs a token, and the loss's top_k is {self.top_logprobs}. "
            f"Start it with --max-logprobs {self.top_logprobs}, or lower that.",
        )

    def check_sglang(self, url: str, *, max_kept_ids: int) -> None:
        """Refuse an SGLang that can't return all the ids that a token may keep."""
        require(
            not self.is_cut or max_kept_ids >= self.most_kept_ids,
            f"{url}: it returns up to {max_kept_ids} kept ids a token, and up to {self.most_kept_ids} may be kept. Set "
            f"rl.top_k well below its limit, or start it with --sampling-mask-max-tokens {self.vocab_size}.",
        )
