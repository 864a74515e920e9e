"""Tells the journal, the totals and the listeners what has become of a call, and moves its state on."""

from flowcage.engine.run.calls import Call, CallState
from flowcage.engine.run.events import Events
from flowcage.engine.run.files import Files
from flowcage.engine.run.ledger import Ledger
from flowcage.engine.run.meter import ChildMeter
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.resumption import Retries
from flowcage.engine.run.setup import Setup
from flowcage.engine.run.totals import Totals
from flowcage.engine.run.verdicts import Loss
from flowcage.engine.run.warnings import STALE_COMMAND
from flowcage.seam.events import AgentEndEvent, AgentQueuedEvent, AgentStartEvent, Outcome
from flowcage.seam.spending import Usage
from flowcage.seam.text import LONG_TEXT, well_formed
from flowcage.store.history import StoredOutcome


class CallRecorder:
    def __init__(
        self, setup: Setup, replayer: Replayer, files: Files | None, ledger: Ledger, totals: Totals, events: Events
    ) -> None:
        self.new_calls: dict[int, str] = {}
        """In a resume, the label of each call that has no old outcome, by seq."""
        self._setup = setup
        self._journal = setup.journal
        self._replayer = replayer
        self._files = files
        self._ledger = ledger
        self._totals = totals
        self._events = events
        self._retries = Retries(setup.journal, totals)

    def accepted(self, call: Call) -> None:
        self._retries.note_call(call)
        if self._setup.attempt > 1 and call.ticket.place is None:
            self.new_calls[call.seq] = call.label

    def queued(self, call: Call) -> None:
        if self._events.are_kept:
            self._events.emit(AgentQueuedEvent, call.ticket.key, seq=call.seq, label=call.label, phase=call.phase)

    def reused(self, call: Call, old: StoredOutcome) -> None:
        """For when the script gets the old answer."""
        failure = old.failure and old.failure.model_copy(update={"seq": call.seq, "label": call.label})
        if failure is None:
            self._retries.note_success(call)
        else:
            self._totals.add_failure(failure)
            self._retries.note_failure(call)
        # What this attempt ran before it was suspended is its own work, of which a kill may have lost the events.
        reused = old.attempt < self._setup.attempt
        if reused and call.is_command and self._files and self._files.have_changed:
            self._totals.warn(STALE_COMMAND)
        self._totals.reused += reused
        self._totals.ran += not reused
        call.child_id = f"{self._setup.id}-{call.seq}"
        with self._events.together():
            self._events.emit(AgentStartEvent, call.ticket.key, reused=reused, **call.identity())
            ending = {"outcome": "failed" if failure else "completed", "failure": failure, "usage": old.usage}
            fields = call.identity() | {"model": self._ledger.spent_before(call.ticket.key).model or call.model}
            self._events.emit(AgentEndEvent, call.ticket.key, reused=reused, **ending, **fields)

    def starting(self, call: Call) -> None:
        call.starts_afresh |= self._replayer.retired
        if self._journal:
            call.position = self._journal.start_call(call.ticket.key, call.options_json, call.prompt)

    def running(self, call: Call, child_id: str) -> None:
        call.state = CallState.RUNNING
        # One that was restarted is still the same child to those who listen.
        if call.child_id is None:
            call.child_id = well_formed(child_id)
            self._totals.ran += 1
            if self._events.are_kept:
                self._events.emit(AgentStartEvent, call.ticket.key, **call.identity())

    async def commit(self, call: Call, answer: str, usage: Usage | None) -> None:
        """Begins to commit the reply, with its files. As a rule the next child need not wait for the end of that."""
        if self._files is None:
            self._add_reply(call, answer, usage)
        else:
            async with self._files.committed_with():
                self._add_reply(call, answer, usage)
        # A listener hears of an end only once the reply is safe, and before the start of the child that gets the slot.
        if self._journal and (self._events.has_listeners or len(answer) > LONG_TEXT):
            await self._journal.flush()

    def _add_reply(self, call: Call, answer: str, usage: Usage | None) -> None:
        if call.state is not CallState.RUNNING:
            return
        self._retries.note_success(call)
        if self._journal:
            self._replayer.retire_the_rest()
            call.batch = self._journal.add_reply(call.position, call.ticket.key, call.seq, answer, usage)
            self._journal.hurry(linger=self._replayer.may_linger)
            call.state = CallState.COMMITTING

    def ended(self, call: Call, outcome: Outcome, meter: ChildMeter, loss: Loss | None) -> None:
        failure, spent = loss.failure if loss else None, meter.spent
        if failure is not None:
            self._totals.add_failure(failure)
            self._replayer.retire_the_rest()
            self._retries.note_failure(call)
        if self._journal and call.position and call.state < CallState.COMMITTING:
            # What stops the run says nothing about this call, so a resume finds it merely unfinished.
            kept = (loss.failure, loss.error) if loss and not loss.stops_the_run else (None, None)
            self._journal.add_loss(call.position, call.ticket.key, call.seq, spent.usage, *kept)
        call.state = CallState.ENDED
        if call.child_id is not None and self._events.are_kept:
            fields = call.identity() | spent.fields()
            if meter.requested_model is not None:
                fields["requested_model"] = meter.requested_model
            self._events.emit(AgentEndEvent, call.ticket.key, outcome=outcome, failure=failure, **fields)
