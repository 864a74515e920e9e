DRY = ("--dry-run", "--sandbox", "process")
SCRIPT = """
export const meta = {name: 'n', description: 'd', phases: [{title: 'Score'}, {title: 'Fix'}]}
phase('Score')
const schema = {type: 'object', properties: {score: {type: 'integer', minimum: 1, maximum: 1e9}}, required: ['score']}
const replies = await parallel(['fast', 'fast', undefined].map(model => () => agent('rate', {schema, model})))
return replies.map(reply => reply.score)
"""


def test_it_reports_phases_agents_and_models_and_stores_nothing(cli):
    cli.write("a.js", SCRIPT)
    done = cli("run", "a.js", *DRY)
    assert [1 <= score <= 1e9 for score in done.value] == [True] * 3
    assert "  Score: 3 agents (2 on fast, 1 on the default model)\n  Fix: never reached\n" in done.stderr
    assert not cli.store.exists()
    assert cli("run", "a.js", *DRY, "--seed", "1").value != done.value


def test_failing_children_expose_a_missing_null_check(cli):
    cli.write("a.js", SCRIPT)
    done = cli("run", "a.js", *DRY, "--fail-rate", "1")
    assert done.returncode == 1
    assert "a.js:6" in done.stderr
    assert "resume" not in done.stderr
