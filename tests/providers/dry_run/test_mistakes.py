import re

import pytest

from flowcage import Engine, ProcessSandbox
from flowcage.providers.dry_run import DryRunProvider
from flowcage.providers.dry_run.mistakes import OPTIONS_OF, find_mistakes
from flowcage.providers.dry_run.outline import Outline
from flowcage.seam.dialects import CLAUDE_CODE, HARNESS

EFORT = "agent() has no option 'efort'; did you mean 'effort'?"


def mistakes(script, dialect=CLAUDE_CODE):
    return [text for _, text in find_mistakes(Outline(script), dialect)]


@pytest.mark.parametrize(
    "script",
    [
        "if (never) await agent(`a ${b(`}`)}`, {label: 'x', efort: 'high'})",
        "agent(p, {...base, [key]: 1, 'efort': level})",
        "agent(p, {efort})",
        "log(`${await agent(p, {efort: 1})}`)",
        "const options = {efort: 'low'}\nawait agent(a, options); await agent(b, options)",
        "const base = {efort: 'low'}; await agent(a, {...base, label: 'l'})",
        "names.map(agent => agent.name); names.map((agent, i) => { agent() }); agent(p, {efort: 1})",
        "for (const agent of all) { log(agent) }\nagent(p, {efort: 1})",
        "function f({agent}) { return agent }\nagent(p, {efort: 1})",
        "const o = {agent: 1, agent(a) {}}; o.agent = 2; pipeline(x, agent); agent(p, {efort: 1})",
        "const half = a / 2, quote = /['\"(]/; agent(p, {efort: 1},)",
    ],
)
def test_a_misspelt_option_is_found(script):
    assert mistakes(script) == [EFORT]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("sh('ls', {timeout: 5})", "sh() has no option 'timeout'; did you mean 'timeoutMs'?"),
        ("ask('?', {default: 1})", "ask() has no option 'default'; the options are schema, timeoutMs"),
        ("agent(p, {agent_type: 'x'})", "agent() has no option 'agent_type'; did you mean 'agentType'?"),
        ("const LIMIT = '5'\nsh(c, {timeoutMs: LIMIT})", "sh() option 'timeoutMs' must be a number, not a string"),
        ("agent({prompt: 'p'})", "agent() needs a string as its first argument, not an object"),
        ("agent(p, 'label')", "agent() takes its options as an object, not as a string"),
        ("parallel([agent('a')])", "parallel() needs functions, not calls that have begun; write () => agent(...)"),
        ("agent(p, {thread: ''})", "agent() option 'thread' must be a name, and not empty"),
        ("await paralell([])", "paralell() is not defined; did you mean parallel()?"),
        ("await tools.file({})", "tools.file() is not listed by the host; flowcage.toml has no [tools.NAME] table"),
        ("await Agent('a')", "Agent() is not defined; did you mean agent()?"),
    ],
)
def test_other_certain_mistakes(script, message):
    assert mistakes(script) == [message]


def test_what_belongs_to_the_other_dialect_is_named():
    script = "await agent(p, {effort: 'low'})\nawait workflow('w')"
    assert mistakes(script) == []
    found = find_mistakes(Outline(script), HARNESS)
    assert [(line, "belongs to the claude-code dialect" in text) for line, text in found] == [(1, True), (2, True)]


@pytest.mark.parametrize(
    "script",
    [
        "const car = {label: 'l', efort: 1, schema: 2}; agent(JSON.stringify({efort: 1}), {schema: {efort: 1}})",
        "agent(p, {[efort]: 1, ...efort, ...(a ? {label: 'l'} : {}), label: a ? b : c, get phase() { return 'p' }})",
        "agent(p, {label: 3, ...rest}); agent(p, {label: 3, label: 'l'}); agent(p, {label: 3 + 'rd'})",
        "agent(p, {efort: 1}.other); agent(p, pick({efort: 1})); agent(...pair, {efort: 1})",
        "agent(p, {effort: `hi${gh}`, stallMs: 60_000, model: undefined, 'l\\x61bel': 'l'})",
        "// agent(p, {efort: 1})\nlog('agent(p, {efort: 1})' + `agent(p, {efort: 1})`)",
        "team.agent(p, {efort: 1}); team?.agent(p, {efort: 1}); team.log(1); console.log({})",
        "const team = {async agent(p, {efort}) {}}; class A { agent(p, {efort}) {} static log({a}) {} }",
        "agent(p, {efort: 1}); async function agent(p, o) {}",
        "const agent = wrap(globalThis.agent); agent(p, {efort: 1})",
        "const a = 1, agent = f; agent(p, {efort: 1})",
        "const {x: {agent}} = helpers; agent(p, {efort: 1})",
        "const [, sh] = helpers; sh(p, {efort: 1})",
        "function f(a, agent = g) { agent(p, {efort: 1}) }",
        "all.map(agent => agent(p, {efort: 1})); all.map(({ask}) => ask(p, {efort: 1}))",
        "for (const agent of all) agent(p, {efort: 1})",
        "if (a) { var agent = f }\nagent(p, {efort: 1})",
        "function wrap() { globalThis.agent = f }\nagent(p, {efort: 1})",
        "let agent; [agent] = all; agent(p, {efort: 1})",
        "const o = {efort: 1}; delete o.efort; agent(p, o)",
        "const o = {efort: 1}; const f = (o) => agent(p, o)",
        "const o = {efort: 1}; for (const o of all) agent(p, o)",
        "let p = null; p = 'text'; agent(p); let q = 0; q += 'x'; agent(q); let r = null; r ??= 'x'; agent(r)",
        "function f(a, p = null) { agent(p) }; const n = 3\n  .toString(); log(n)",
        "const text = [a, b]\n.join(); agent(text); agent([a, b].join('\\n'))",
        "const agents = () => 1; agents(); function phases() {} phases(); const f = (logs) => logs()",
        "const tools = ['a']; tools.map(f)",
        "all.map(({tools}) => tools.join()); args.tools.map(f); tools.toString(); tools[name]({})",
        "if (typeof agents === 'function') agents()",
        "if (a) /agent(p, {efort: 1})'/.test(b)",
        "parallel([() => agent('a'), async () => agent('b')]); pipeline(args, f)",
    ],
)
def test_no_false_alarm(script):
    assert mistakes(script) == []


@pytest.fixture(scope="module")
async def run():
    async with Engine({"dry": DryRunProvider()}, sandbox=ProcessSandbox(warm=0)) as engine:

        async def value_of(script, dialect):
            result = await engine.run(script, filename="a.js", dialect=dialect.name)
            assert result.error is None
            return result.value

        yield value_of


@pytest.mark.parametrize("dialect", [HARNESS, CLAUDE_CODE], ids=lambda dialect: dialect.name)
async def test_a_real_run_refuses_all_that_is_found_and_knows_the_same_options(run, dialect):
    values = ["'low'", "'worktree'", "'x'", "`low`", "0", "5", "null", "true", "['Write']", "{type: 'object'}"]
    names = sorted({*CLAUDE_CODE.options, *OPTIONS_OF["sh"], "other"})
    calls = [
        f"{hook}('p', {{{name}: {value}}})" for hook in ("agent", *OPTIONS_OF) for name in names for value in values
    ]
    calls += [f"{hook}({value})" for hook in ("agent", "phase", "log", "parallel") for value in ("", *values)]
    tries = "".join(f"try {{ await {call}; all.push('') }} catch (e) {{ all.push(e.message) }}\n" for call in calls)
    errors = await run(f"const all = []\n{tries}return all", dialect)
    for call, error in zip(calls, errors, strict=True):
        found = mistakes(call, dialect)
        assert bool(error) or not found, call
        assert "needs a workspace" not in error or not found, call
        assert ("has no option" in error) == any("has no option" in each for each in found), call
        if re.search(r"option '\w+' must be (a string|a number)", error) or "not 'x'" in error:
            assert found, call


async def test_no_global_is_taken_for_a_misspelt_hook(run):
    names = await run("return Object.getOwnPropertyNames(globalThis)", CLAUDE_CODE)
    assert {"agent", "parseInt"} <= set(names)
    assert mistakes("\n".join(f"{name}(x)" for name in names)) == []
