"""Plans for traces that scripts produce too seldom to be tested through a run."""

import json

from flowcage.engine.files.planning import make_plan
from flowcage.engine.files.trace import Traces
from flowcage.seam import log


def test_a_shared_change_is_planned_when_its_first_owner_has_moved_to_a_trace_without_it():
    entries = [
        ("", log.TraceStarted("first"), None),
        ("a", log.StepStarted("command"), None),
        ("b", log.StepStarted("command"), None),
        ("", log.PathsChanged([2, 3]), {"archive:tmp:9": [None, "saved"]}),
        ("", log.TraceStarted("second"), None),
        ("", log.StepsKept(), [["start", 2]]),
    ]
    traces = Traces((at, key, entry, json.dumps(body).encode()) for at, (key, entry, body) in enumerate(entries, 1))
    plan = make_plan(traces, [traces.steps_of(2), traces.steps_of(3)], set(traces.steps.values()), None, ())
    assert (list(plan.changes_to), plan.unclear, plan.doubts) == (["archive:tmp:9"], {}, {})
