import pytest

from flowcage.seam.keys import Redactor, keys_among


def test_an_author_is_no_secret_but_an_authorization_is():
    values = {"GIT_AUTHOR_EMAIL": "someone@example.com", "Authorization": "long-enough", "X_AUTH": "also-long-enough"}
    assert set(keys_among(values)) == {"long-enough", "also-long-enough"}


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("ANTHROPIC_API_KEY", "sk-dummy-0123", "[redacted]"),
        ("GITHUB_PAT", "dummy_0123456", "[redacted]"),
        ("DATABASE_URL", "postgres://app:dummy-0123@db/app", "postgres://app:[redacted]@db/app"),
        ("DEPLOY_KEY", "-----BEGIN KEY-----\ndummy0123\n-----END KEY-----", "[redacted]"),
        ("SSH_AUTH_SOCK", "/run/agent.sock", "/run/agent.sock"),
        ("MAX_TOKENS", "10000000", "10000000"),
        ("POSTGRES_PASSWORD", "postgres", "postgres"),
    ],
)
def test_a_reply_loses_secrets_and_keeps_ordinary_words(name, value, shown):
    assert Redactor(keys_among({name: value})).text(value) == shown


def test_a_failure_also_loses_a_password_that_reads_like_a_word():
    assert Redactor(["sunshine"]).error("+ login -p sunshine") == "+ login -p [redacted]"
