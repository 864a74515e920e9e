"""flowcage as the workflow engine of DeepSeek Harness (dsh).

`patch.py` has dsh load `engine.mjs`, which starts one process for each run. `run.py` is that process, and its children
are dsh's own subagents. The two talk in lines of JSON over a socket:

    dsh       {"start": {script, meta, args?, maxTotalAgents?}, "origin": {...}}, and perhaps {"cancel": reason}
    flowcage  {"event": name, "payload": ...} any number of times, and last {"result": ...}

    flowcage  {"child": n, "open": {prompt, label, schema?, provider?, model?}}
    dsh       {"child": n, "started": id}, then {"child": n, "ended": ...}; or for either, {"child": n, "fault": text}
    flowcage  {"child": n, "dispose": true}, at any time
    dsh       {"child": n, "disposed": true}
"""
