"""Sends the script its answers. This is the plain way; `Replay` adds the journal."""

from flowcage.engine.books import Books
from flowcage.engine.calls import Call
from flowcage.seam.agents import Usage
from flowcage.seam.errors import WorkflowError
from flowcage.seam.results import ChildFailure
from flowcage.wire.frames import Reply, Turn, violation
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.session import Session


class Replies:
    seed: str | None = None

    def __init__(self, session: Session, books: Books) -> None:
        self._session = session
        self._books = books
        self._closed = False
        self.calls_are_queued = False
        """Then an answer may wait a moment: any call that it leads to would only join the queue."""

    @property
    def flowing(self) -> bool:
        """Whether answers leave as they come. No child starts while they would only pile up."""
        return not self._session.congested

    async def wait_until_flowing(self) -> None:
        await self._session.wait_for_room()

    def send(self, request_id: int, key: str, answer: str | WorkflowError) -> None:
        self._transmit(request_id, key, answer)

    def send_recomputed(self, request_id: int, key: str, answer: str | WorkflowError) -> None:
        """For an answer that is worked out anew in every attempt."""
        self._transmit(request_id, key, answer)

    def refuse(self, request_id: int, error: WorkflowError) -> None:
        self._transmit(request_id, self.new_key("refused"), error, refused=True)

    def _transmit(self, request_id: int, key: str, answer: str | WorkflowError, *, refused: bool = False) -> None:
        if self._closed:
            return
        reply: Reply = {"id": request_id, "spent": self._books.output_tokens}
        if key:
            reply["turn"] = self.turn(key)
        if isinstance(answer, WorkflowError):
            reply["code"], reply["refused"], answer = answer.code, refused, answer.message
        self._session.reply(reply, answer, linger=self.calls_are_queued)

    def close(self) -> None:
        self._closed = True

    def new_key(self, content: str) -> str:
        return ""

    def turn(self, key: str) -> Turn:
        return {"key": key}

    def reuse_call(self, call: Call) -> bool:
        """Take over the call if an earlier attempt has its reply."""
        return False

    def reuse_sleep(self, request_id: int, key: str) -> bool:
        """Take over the sleep if an earlier attempt has waited it out."""
        return False

    async def commit(self, call: Call, answer: str, usage: Usage | None) -> None:
        """Returns once the reply can no longer be lost."""

    def record_loss(self, call: Call, failure: ChildFailure | None, usage: Usage | None) -> None:
        pass

    def record_clock(self, turn: pb.Turn) -> None:
        raise violation("it sent clock readings in a run that has no journal")
