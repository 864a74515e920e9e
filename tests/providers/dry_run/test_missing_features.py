import pytest

from flowcage.providers.dry_run.missing_features import written_calls
from flowcage.providers.dry_run.outline import Outline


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
