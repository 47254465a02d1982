"""The messages that travel as protobuf: a batch of datums, its log-probs, and sampled sequences."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.service.calls import Datum, ForwardBackward, PassResult, SampleResult, Span, TopK

MAX_DENSE_BYTES = 256 * 2**20  # of one request's sparse tensors, once they are filled in
_DTYPES = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}
_NOT_SCORED = -99999.0  # The SDK's mark for an empty place among the top k.


def parse(body: bytes) -> tuple[pb.ForwardBackwardRequest, int]:
    """Return the request, and the bytes that its sparse tensors will take."""
    try:
        request = pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise InputError("The body is not a ForwardBackwardRequest in protobuf. Use tinker 0.38 or later.") from None
    tensors = (tensor for datum in request.data for tensor in datum.loss_fn_inputs.values())
    dense_bytes = sum(8 * abs(math.prod(tensor.shape[:2])) for tensor in tensors if tensor.HasField("sparse_csr"))
    require(dense_bytes <= MAX_DENSE_BYTES, f"Sparse inputs fill over {MAX_DENSE_BYTES >> 20} MiB. Send fewer at once.")
    return request, dense_bytes


def read_pass(request: pb.ForwardBackwardRequest) -> ForwardBackward:
    """Return the call. One that can't be read has a `problem`, since the service must know of its failure."""
    call = ForwardBackward(model=request.model_id, data=[], loss_fn=request.loss_fn, forward_only=request.forward_only)
    try:
        return _with_inputs(call, request)
    except InputError as error:
        return replace(call, problem=str(error))


def _with_inputs(call: ForwardBackward, request: pb.ForwardBackwardRequest) -> ForwardBackward:
    size = request.ByteSize()
    request.DiscardUnknownFields()
    require(request.ByteSize() == size, "The request has fields that the server's SDK lacks. Upgrade tinker there.")
    has_heads = request.head_losses or any(datum.head_loss_fn_inputs for datum in request.data)
    require(not has_heads, "head_losses are not supported. Train the language-model head alone.")
    config: dict[str, float | str] = dict(request.loss_fn_config)
    config |= {key: one.text if one.HasField("text") else one.number for key, one in request.loss_fn_config_v2.items()}
    data = [_datum(datum, f"datum {index}") for index, datum in enumerate(request.data)]
    return replace(call, data=data, loss_fn_config=config)


def write_pass(result: PassResult) -> bytes:
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=result.metrics)
    for values in result.logprobs:  # Each has a record of its own, since datums may differ in K.
        data = _raw(values, np.float32)
        offsets = _raw([0, len(data)], np.int64)
        tensor = pb.BatchedTensor(data=data, offsets=offsets, dtype=pb.DTYPE_FLOAT32, trailing_shape=values.shape[1:])
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": tensor})
    return output.SerializeToString()


def write_samples(result: SampleResult, targets: Any) -> bytes:
    """`targets` is the request's `target_prompt_logprobs`, whose layout their log-probs get."""
    response = pb.SampleResponse(topk_prompt_logprobs=_top_k(result.prompt_top_k))
    if result.prompt_logprobs is not None:
        response.prompt_logprobs = _raw(result.prompt_logprobs, np.float32)
    if (scores := result.target_logprobs) is not None:
        tensor = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=scores.shape, dense=_raw(scores, np.float32))
        if rows := targets.sparse_crow_indices:
            columns, sparse = targets.sparse_col_indices, tensor.sparse_csr
            sparse.values = _raw(scores[np.repeat(np.arange(len(scores)), np.diff(rows)), columns], np.float32)
            sparse.crow_indices, sparse.col_indices = _raw(rows, np.int64), _raw(columns, np.int64)
        response.target_prompt_logprobs.CopyFrom(tensor)
    for sequence in result.sequences:
        response.sequences.add(
            stop_reason=pb.STOP_REASON_STOP if sequence.stop_reason == "stop" else pb.STOP_REASON_LENGTH,
            tokens=_raw(sequence.tokens, np.int32),
            logprobs=_raw(sequence.logprobs, np.float32),
            topk_sampled_logprobs=_top_k(sequence.top_k),
        )
    return response.SerializeToString()


def densify(rows: Any, columns: Any, values: Any, shape: list[int]) -> np.ndarray:
    """Fill in the zeros of a matrix in CSR form. Raise a ValueError or a RuntimeError if it is malformed."""
    require(len(shape) == 2, "a sparse tensor must have two axes")
    require(8 * abs(math.prod(shape)) <= MAX_DENSE_BYTES, f"it fills over {MAX_DENSE_BYTES >> 20} MiB")
    indices = (torch.tensor(rows, dtype=torch.long), torch.tensor(columns, dtype=torch.long))
    return torch.sparse_csr_tensor(*indices, torch.tensor(values), shape, check_invariants=True).to_dense().numpy()


def _datum(datum: pb.Datum, where: str) -> Datum:
    for chunk in datum.model_input:
        kind = next((field.name for field, _ in chunk.ListFields()), "empty")
        require(kind == "encoded_text", f"{where}: '{kind}' chunks are not supported. Give token ids alone.")
        require(len(chunk.encoded_text.tokens) % 4 == 0, f"{where}: the tokens of model_input must be int32.")
    tokens = np.frombuffer(b"".join(chunk.encoded_text.tokens for chunk in datum.model_input), np.int32)
    inputs = {}
    for name, tensor in datum.loss_fn_inputs.items():
        try:
            inputs[name] = _dense(tensor)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{where}: {brief(name)} of loss_fn_inputs is malformed: {error}.") from None
    spans = [
        Span(length=run.length, sequence_id=run.sequence_id, offset=run.offset)
        if (run := span.sampled_tokens).length
        else Span(length=span.prompt_tokens.length)
        for span in datum.loss_fn_input_spans
    ]
    return Datum(model_input=tokens.astype(np.int64), loss_fn_inputs=inputs, spans=spans)


def _dense(tensor: pb.Tensor) -> np.ndarray:
    require(tensor.dtype in _DTYPES, "its type must be float32 or int64")
    dtype, shape, sparse = _DTYPES[tensor.dtype], list(tensor.shape), tensor.sparse_csr
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(shape or -1).copy()
    rows, columns = np.frombuffer(sparse.crow_indices, np.int64), np.frombuffer(sparse.col_indices, np.int64)
    return densify(rows, columns, np.frombuffer(sparse.values, dtype), shape)


def _top_k(top: TopK | None) -> pb.TopkLogprobs | None:
    if top is None:
        return None
    length, k = top.ids.shape
    logprobs = np.where(np.isnan(top.logprobs), _NOT_SCORED, top.logprobs)
    return pb.TopkLogprobs(token_ids=_raw(top.ids, np.int32), logprobs=_raw(logprobs, np.float32), k=k, length=length)


def _raw(values: Any, dtype: type) -> bytes:
    return np.asarray(values, dtype).tobytes()
