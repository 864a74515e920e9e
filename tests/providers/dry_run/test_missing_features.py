import pytest

from flowcage import AgentRequest, CommandProvider, ModelProvider
from flowcage.providers.dry_run.missing_features import find_missing_features, written_calls
from flowcage.providers.dry_run.outline import Outline
from flowcage.seam.routing import routed


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("agent('a')", [{}]),
        ("""agent(p, {...base, 'model': "m", schema: {model: 'no'}})""", [{"model": "m"}]),
        ("agent(p, {disallowedTools: ['a', 'b'], isolation: 'other'})", [{"disallowed_tools": ("a", "b")}]),
        ("const T='t',model='m';agent(p,{agentType:T,model})", [{"agent_type": "t", "model": "m"}]),
        ("const options = {agentType: 't', label: 'l'}", [{"agent_type": "t"}]),
        ("let m = 'a'; m = 'b'; const n = 'c' + d; agent(p, {model: m, provider: n, agentType: x ? 'y' : 'z'})", [{}]),
        ("// agent(p, {model: 'no'})\nconst car = {model: 'no'}; log(`{agentType: 'no'} ${f({model: 'no'})}`)", []),
        ("agent(`a ${f(/[}]/)} )`, {model: 'm'})", [{"model": "m"}]),
        ("agent(\n  'p',\n)", [{}]),
    ],
)
def test_only_what_is_written_out_for_a_call_is_found(script, options):
    assert [found for _, found in written_calls(Outline(script))] == options


def test_a_threads_later_call_is_vetted_with_what_it_inherits():
    default = CommandProvider("cat", agent_types={"writer": {"prompt": "", "provider": "model"}})
    provider = routed("p", {"p": default, "model": ModelProvider("m", base_url="http://127.0.0.1:9/v1")})
    script = "agent('a', {thread: 't', agentType: 'writer'})\nagent('b', {thread: 't'})\nagent('c', {thread: 'u'})"
    missing = find_missing_features(provider, Outline(script), AgentRequest(prompt=""))
    assert list(missing.faults.values()) == [3]
