"""Runs for workers that share nothing with the test but a database.

Their children are a command, which notes each call and its host there, and waits while the test holds that prompt.
"""

import json
import time

import psycopg

SCRIPT = """export const meta = {name: 'errand', description: 'One call after another'}
const replies = []
for (const prompt of args) replies.push(await agent(prompt))
return replies"""
_CHILD = """
import socket, sys, psycopg
prompt = sys.stdin.read()
with psycopg.connect(sys.argv[1], autocommit=True) as database:
    database.execute("INSERT INTO public.errands (prompt, host) VALUES (%s, %s)", [prompt, socket.gethostname()])
    database.execute("SELECT pg_advisory_lock_shared(hashtext(%s))", [prompt])
print(prompt.upper())
"""


def _database_of(store):
    return store.partition("?schema=")[0]


def provider_table(url, python="python3"):
    return f"[providers.main]\ncommand = {json.dumps([str(python), '-c', _CHILD, _database_of(url)])}\n"


class Errands:
    def __init__(self, url):
        self._database = psycopg.connect(_database_of(url), autocommit=True)
        self._database.execute("CREATE TABLE public.errands (number serial, prompt text, host text)")

    def close(self):
        self._database.close()

    def hold(self, *prompts):
        for prompt in prompts:
            self._database.execute("SELECT pg_advisory_lock(hashtext(%s))", [prompt])

    def release(self, prompt):
        self._database.execute("SELECT pg_advisory_unlock(hashtext(%s))", [prompt])

    def hosts(self, prompt):
        """The host of each call with that prompt, in order."""
        rows = self._database.execute("SELECT host FROM public.errands WHERE prompt = %s ORDER BY number", [prompt])
        return [host for (host,) in rows]

    def await_call(self, prompt, count=1):
        """The host of the `count`-th call with that prompt. The test's own timeout bounds the wait."""
        while len(hosts := self.hosts(prompt)) < count:
            time.sleep(0.1)
        return hosts[count - 1]
