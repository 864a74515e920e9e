"""What all the children of a run share."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flowcage.engine.run.events import Events
from flowcage.engine.run.ledger import Ledger
from flowcage.engine.run.questions import Questions
from flowcage.engine.run.reuse import ReuseRules
from flowcage.engine.run.setup import Setup
from flowcage.engine.run.slots import SlotQueue
from flowcage.seam.errors import WorkflowError

if TYPE_CHECKING:
    from flowcage.engine.files.workspace import RunWorkspace


@dataclass(frozen=True)
class RunParts:
    setup: Setup
    events: Events
    ledger: Ledger
    slots: SlotQueue
    questions: Questions
    rules: ReuseRules
    workspace: "RunWorkspace | None"
    stop_run: Callable[[WorkflowError], None]
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    thread: int = field(default_factory=threading.get_ident)
