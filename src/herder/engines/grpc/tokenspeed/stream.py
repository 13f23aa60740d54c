"""The two forms of TokenSpeed's Generate stream."""

from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from herder.core.job import Job, TokenSink
from herder.engines.grpc.scheduler import SchedulerStream
from herder.engines.server_args import ServerArgs


class DeltaStream(SchedulerStream):
    parse = pb.GenerateResponse.FromString


class CumulativeStream(SchedulerStream):
    """Each chunk holds all the ids so far, and the logprobs of at least the new ones."""

    def __init__(self, job: Job, sink: TokenSink) -> None:
        super().__init__(job, sink)
        self._seen = 0

    def parse(self, message: bytes) -> pb.GenerateResponse:
        response = pb.GenerateResponse.FromString(message)
        if response.HasField("chunk"):
            ids, given = response.chunk.token_ids, response.chunk.output_logprobs
            del ids[: self._seen]
            self._seen += len(ids)
            for values in (given.token_logprobs, given.top_logprobs):
                del values[: max(len(values) - len(ids), 0)]
        return response


def stream_kind(args: ServerArgs) -> type[SchedulerStream]:
    """An engine that does not detokenize sends deltas only under `--stream-output`."""
    detokenizes = not args.flag("skip_tokenizer_init") and args.flag("enable_inline_detokenizer", unsaid=True)
    return DeltaStream if detokenizes or args.flag("stream_output") else CumulativeStream
