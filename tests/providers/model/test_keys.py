from flowcage.providers.model.keys import keys_among


def test_an_author_is_no_secret_but_an_authorization_is():
    values = {"GIT_AUTHOR_EMAIL": "someone@example.com", "Authorization": "long-enough", "X_AUTH": "also-long-enough"}
    assert set(keys_among(values)) == {"long-enough", "also-long-enough"}
