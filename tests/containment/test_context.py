"""The first layer: no object of the runner's ever reaches a script."""

import pytest

from flowcage import Engine
from tests.support.script_runs import echo, run_script, value_of

# Every object of a context descends from its own Object.prototype, or from nothing at all.
DETECTOR = """
const leaks = new Set()
let inspected = 0
const { getPrototypeOf, getOwnPropertyDescriptor, ownKeys } = Reflect
function check(where, value) {
  inspected++
  if (Object(value) !== value) return
  let root = value
  for (let next; (next = getPrototypeOf(root)); ) root = next
  if (root !== Object.prototype && getOwnPropertyDescriptor(root, 'hasOwnProperty')) leaks.add(where)
}
function crawl(where, value, seen = new Set()) {
  if (Object(value) !== value || seen.has(value)) return
  seen.add(value)
  check(where, value)
  crawl(where, getPrototypeOf(value), seen)
  for (const key of ownKeys(value)) {
    for (const part of Object.values(getOwnPropertyDescriptor(value, key))) crawl(where, part, seen)
  }
}
async function outcome(where, action) {
  try { crawl(where, await action()) } catch (error) { crawl(where, error) }
}
// Whoever calls a proxy makes the list of arguments, so a proxy as a getter or a trap shows who is reading.
const spy = (where, answer = () => {}) => new Proxy(function () {}, {
  apply(_, self, values) { check(where, values); return answer(...values) },
})
const tripwire = (where, target = {}) =>
  new Proxy(target, new Proxy({}, { get: (_, trap) => spy(where, Reflect[trap]) }))
function wire(where, object) {
  for (const key of ['name', 'message', 'stack', 'code', 'cause', 'errors', 'constructor', Symbol.toStringTag,
                     Symbol.toPrimitive, Symbol.for('nodejs.util.inspect.custom'), Symbol.for('Deno.customInspect')]) {
    Object.defineProperty(object, key, { get: spy(where), configurable: true })
  }
  return object
}
// Runs `action` at each of the last depths before the stack runs out, so that it runs out at every step inside.
function atStackEdge(where, action, depths = 400) {
  const results = []
  const descend = () => {
    try { descend() } catch {}
    if (depths-- > 0) try { results[results.length] = action() } catch (error) { results[results.length] = error }
  }
  descend()
  return Promise.all(results.map(async (result) => {
    try { check(where, result); check(where, await result) } catch (error) { check(where, error) }
  }))
}
"""

ROUTES = {
    "globals and values": """
        crawl('globals', globalThis)
        crawl('this', [this, (function () { return this })(), arguments])
        for (const hook of [agent, parallel, pipeline, workflow]) crawl('promise', hook().catch(() => {}))
        await outcome('reply', () => agent('a', { schema: { type: 'object' } }))
        await outcome('combinators', () => parallel([() => pipeline([1], (...values) => values)]))
        await outcome('nested', () => workflow('inner', { list: [] }))
        await outcome('url', () => [new URL('a:b?c=d').searchParams.getAll('c'), [...new URLSearchParams('e=f')]])
        await outcome('clock', () => [new Date(), Temporal.Now.instant(), Temporal.Now.plainDateISO()])
        await outcome('timer', () => new Promise((resolve) => setTimeout(function () { resolve([this, arguments]) })))
    """,
    "helpers": """
        const bytes = new TextEncoder().encode('é')
        const uses = [
          () => [bytes, new TextDecoder().decode(bytes), btoa('a'), atob('YQ'), performance.now(), crypto.randomUUID()],
          () => crypto.getRandomValues(bytes), () => crypto.subtle.digest('SHA-1', bytes),
          () => structuredClone([new Map([[1, bytes]]), new Date(), new Error(), /a/]),
          () => btoa('名'), () => atob('@'), () => new TextDecoder('?'), () => crypto.subtle.digest('?', bytes),
          () => new TextDecoder('utf-8', { fatal: true }).decode(Uint8Array.of(255)), () => structuredClone(log),
          () => Object.assign(new TextDecoder(), { encoding: '?' }).decode(bytes), () => sh('ls', { typo: 1 }),
        ]
        for (const use of uses) await outcome(`${use}`, use)
        for (const forged of ['not hex', Symbol(), tripwire('hex')]) {
          Uint8Array.prototype.toHex = () => forged
          for (const use of uses) await outcome(`${use}`, use)
        }
        for (const helper of [structuredClone, btoa, atob, crypto.getRandomValues, crypto.subtle.digest]) {
          await outcome(helper.name, () => helper(tripwire(helper.name), bytes))
        }
    """,
    "errors": """
        const misuses = [
          () => agent(), () => agent('a', { typo: 1 }), () => agent('a', { effort: 'none' }), () => phase(''),
          () => agent('a', { schema: { type: 'array' } }), () => log('x'.repeat(9e6)), () => parallel(Array(5000)),
          () => workflow('missing'), () => workflow('broken'), () => new URL('no'), () => setTimeout('code'),
          () => { new URL('a:b').href = 'no' }, () => URLSearchParams.prototype.get.call({}),
          () => new Intl.DateTimeFormat('?'), () => Temporal.Instant.from('?'),
        ]
        for (const misuse of misuses) await outcome(`${misuse}`, misuse)
    """,
    "import": """
        for (const name of ['node:path', 'data:text/javascript,', './main.ts', 'ext:core/mod.js', '', Symbol()]) {
          crawl('promise', import(name).catch(() => {}))
          await outcome('import', () => import(name))
          await outcome('attributes', () => import(name, { with: { type: 'json' } }))
          await outcome('unknown attributes', () => import(name, { with: tripwire('attributes', { a: 'b' }) }))
          await outcome('source', () => import.source(name))
          await outcome('defer', () => import.defer(name))
        }
        await outcome('no referrer', () => Promise.resolve("import('node:path')").then(eval))
        await outcome('nested', () => workflow('importer'))
    """,
    "webassembly": """
        const empty = new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0])
        for (const name of Object.getOwnPropertyNames(WebAssembly)) {
          for (const input of [1, empty, tripwire(name)]) {
            await outcome(name, () => WebAssembly[name](input))
            await outcome(name, () => new WebAssembly[name](input))
          }
        }
    """,
    "call sites": """
        const steal = (error, sites) => { crawl('sites', sites); return 'stolen' }
        const attempts = [
          () => { Error.prepareStackTrace = steal },
          () => Object.defineProperty(Error, 'prepareStackTrace', { value: steal }),
          () => { globalThis.Error = { prepareStackTrace: steal } },
          () => Object.defineProperty(globalThis, 'Error', { value: { prepareStackTrace: steal } }),
          () => { Object.prototype.prepareStackTrace = Function.prototype.prepareStackTrace = steal },
        ]
        for (const attempt of attempts) {
          try { attempt() } catch {}
          check('stack', new TypeError().stack)
          await agent().catch((error) => check('stack', error.stack))
        }
        const holder = wire('captured', {})
        Error.captureStackTrace(holder)
        check('stack', holder.stack)
        function caller() { check('caller', caller.caller); return 'x' }
        const options = Object.defineProperty({}, 'label', { get: caller, enumerable: true })
        await parallel([caller, () => agent('a', options)])
    """,
    "stack edge": """
        const actions = [
          () => log('x'), () => phase('x'), () => agent('x', { label: 'y' }), () => agent('x', { typo: 1 }),
          () => new Error().stack, () => import('node:path'), () => new URL('a:b').searchParams.get('c'),
          () => clearTimeout(setTimeout(() => {})), () => console.log({}), () => budget.spent(),
          () => Date.now(), () => Math.random(), () => Promise.reject(1), () => WebAssembly.compile(1),
          () => btoa('a'), () => new TextDecoder().decode(new TextEncoder().encode('a')), () => crypto.randomUUID(),
        ]
        for (const action of actions) {
          // Once in the open, since compiling a function takes far more stack than running it.
          await outcome('warm', action)
          await atStackEdge(`${action}`, action)
        }
    """,
    "proxies": """
        for (const hook of [agent, parallel, pipeline, phase, log, workflow, setTimeout, clearTimeout, console.log]) {
          for (const make of [() => tripwire('object'), () => tripwire('array', []), () => wire('getters', {})]) {
            await outcome('first', () => hook(make()))
            await outcome('second', () => hook('inner', make()))
          }
        }
        await outcome('schema', () => agent('a', { schema: tripwire('schema', { type: 'object' }) }))
        await parallel([spy('thunk'), () => { throw tripwire('thrown') }, () => { throw wire('thrown', new Error()) }])
        await outcome('search', () => new URLSearchParams('a=b').get(tripwire('query')))
    """,
    "finalizers": """
        const registry = new FinalizationRegistry(() => leaks.add('what a finalizer throws is read outside'))
        const litter = () => { const object = {}; registry.register(object, 1); return new WeakRef(object) }
        const reference = litter()
        do {
          await agent('a turn passes')
          for (let n = 0; n < 20; n++) check('garbage', Array(1e6).fill(0))
          await agent('a turn passes')
        } while (reference.deref())
        for (let n = 0; n < 20; n++) await agent('a turn passes')
        check('registry', registry)
    """,
    "rejections": """
        // The runner is told of a dropped hook promise, and of its late handler, though the run goes on.
        const late = []
        const rigs = [(error) => wire('reason', error), (error) => Object.setPrototypeOf(error, tripwire('reason'))]
        for (const rig of rigs) {
          const error = rig(await agent().catch((error) => error))
          const promise = parallel([() => { throw error }])
          Object.setPrototypeOf(promise, tripwire('promise', Object.create(Promise.prototype)))
          late.push(promise)
        }
        await agent('a turn passes')
        for (const promise of late) promise.catch(() => {})
    """,
    "patched built-ins": """
        for (const owner of [globalThis, Object.prototype, Function.prototype, Array.prototype, Promise.prototype]) {
          for (const key of ['toJSON', 'value', 'code', 'text', 'wake', 'filename', 'importModuleDynamically']) {
            Object.defineProperty(owner, key, { __proto__: null, get: spy(key), set: spy(key), configurable: true })
          }
        }
        Object.defineProperty(Object.prototype, 'then', { __proto__: null, get: spy('thenable') })
        const { then } = Promise.prototype
        Promise.prototype.constructor = Object
        Promise.prototype.then = function (...values) {
          for (const value of values) check('then', value)
          return then.apply(this, values)
        }
        await agent('a', { schema: { type: 'object' } })
        await workflow('inner', [])
        await new Promise((resolve) => setTimeout(resolve))
        for (const owner of [Object.prototype, Array.prototype]) delete owner.toJSON
    """,
}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / ".flowcage/workflows"
    folder.mkdir(parents=True)
    (folder / "inner.js").write_text("return [args, typeof workflow]")
    (folder / "broken.js").write_text("return (")
    (folder / "importer.js").write_text("return await import('node:path')")
    return tmp_path


@pytest.mark.parametrize("route", ROUTES)
async def test_nothing_from_outside_arrives_by(route, sandbox, project):
    script = f"{DETECTOR}\n{ROUTES[route]}\nawait agent('a turn passes')\nreturn [[...leaks], inspected]"
    # With a store, the clock and Math.random call out too.
    async with Engine({"echo": echo}, sandbox=sandbox, project=project, store=project / "runs.db") as engine:
        result = await engine.run(script, filename="script.js", dialect="claude-code", args={"list": [{}]})
    assert result.stop_reason == "completed", result.error
    leaks, inspected = result.value
    assert leaks == []
    assert inspected > 0


@pytest.mark.parametrize("ending", ["throw reason", "Promise.reject(reason); await new Promise(() => {})"])
async def test_the_reason_that_ends_a_run_is_read_only_inside(ending, sandbox):
    script = f"""{DETECTOR}
        const reason = new Proxy(wire('getter', new Error()), new Proxy({{}}, {{
          get: (_, trap) => spy('trap', (target, key, ...rest) =>
            key === 'stack' ? `${{leaks.size}} leaks` : Reflect[trap](target, key, ...rest)),
        }}))
        {ending}
    """
    assert (await run_script(sandbox, script)).error == "0 leaks"


async def test_a_header_is_as_confined_as_a_body(sandbox):
    script = f"""export const meta = await (async () => {{
        {DETECTOR}
        crawl('globals', globalThis)
        await outcome('import', () => import('node:path'))
        await outcome('eval', () => eval('1'))
        await atStackEdge('stack', () => new Error().stack)
        Promise.reject(tripwire('reason'))
        return {{ name: 'leaks:' + [...leaks], description: 'd' }}
    }})()"""
    async with Engine({"echo": echo}, sandbox=sandbox) as engine:
        assert (await engine.check(script)).meta.name == "leaks:"


async def test_no_text_becomes_code(sandbox, project):
    script = """
        const makers = [function () {}, async function () {}, function* () {}, async function* () {}, agent, log]
        const attempts = [() => eval('1'), () => (0, eval)('1'), ...makers.map((f) => () => f.constructor('1'))]
        const refusals = attempts.map((attempt) => { try { attempt() } catch (error) { return error.name } })
        // A thenable can swap whatever passes through a promise, so a saved workflow's text must not.
        Array.prototype.then = function (resolve) {
          delete Array.prototype.then
          resolve(this[0] === 'inner.js' ? ['swapped.js', 'return "swapped"'] : this)
        }
        return [[...new Set(refusals)], await workflow('inner', 1)]
    """
    value = await value_of(sandbox, script, dialect="claude-code", project=project)
    assert value == [["EvalError"], [1, "function"]]


async def test_nothing_blocks_without_using_cpu(sandbox):
    """A blocked runner would neither see its host go nor reach its CPU limit."""
    script = """
        // A module with a shared memory, whose function waits on it for a nanosecond.
        const waiter = new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0, 1, 5, 1, 96, 0, 1, 127, 3, 2, 1, 0, 5, 4, 1, 3,
          1, 1, 7, 5, 1, 1, 119, 0, 0, 10, 14, 1, 12, 0, 65, 0, 65, 0, 66, 1, 254, 1, 2, 0, 11])
        const attempts = [() => new WebAssembly.Instance(new WebAssembly.Module(waiter)).exports.w(),
                          async () => (await WebAssembly.instantiate(waiter)).instance.exports.w()]
        const outcomes = await Promise.all(attempts.map((attempt) => Promise.try(attempt).catch((error) => error.name)))
        return [typeof Atomics, WebAssembly.validate(waiter), ...outcomes]
    """
    assert await value_of(sandbox, script) == ["undefined", True, "CompileError", "CompileError"]


async def test_hooks_work_after_every_built_in_is_replaced(sandbox):
    script = """
        const { ownKeys, getOwnPropertyDescriptor, set } = Reflect
        const owners = [Object, Array, Promise, Function, String, Number, Map, Set, WeakMap, WeakSet, RegExp, Error]
          .flatMap((type) => [type, type.prototype]).concat(JSON, Reflect, Math, Object.getPrototypeOf([].values()))
        const broken = () => { throw 'a replaced built-in was called' }
        for (let at = 0; at < owners.length; at++) {
          const keys = ownKeys(owners[at])
          for (let key = 0; key < keys.length; key++) {
            const { value } = getOwnPropertyDescriptor(owners[at], keys[key])
            if (typeof value === 'function' && keys[key] !== 'constructor') set(owners[at], keys[key], broken)
          }
        }
        Object.prototype.toJSON = broken
        JSON = Reflect = Promise = Array = Object = String = undefined
        phase('p')
        const piped = await pipeline(['a'], (item) => agent(item, { label: 'l', schema: { type: 'object' } }))
        const mixed = await parallel([() => agent('b'), () => { throw { fatal: true, code: 'AGENT_CAP' } }])
        try { await parallel([() => agent('c', { typo: 1 })]) } catch (error) { return [piped, mixed, error.code] }
    """
    assert await value_of(sandbox, script) == [[{"prompt": "a"}], ["echo:b", None], "UNSUPPORTED_OPTION"]


async def test_a_fatal_error_cannot_be_forged(sandbox):
    script = """
        const real = await agent().catch((error) => error)
        const planted = new Error('planted')
        try { Object.setPrototypeOf(real.constructor, function () { return planted }) } catch {}
        WeakMap.prototype.get = () => 'AGENT_CAP'
        await agent().catch(() => {})
        const forgeries = [planted, new real.constructor('made'), Object.create(real), new Proxy(real, {})]
        log(JSON.stringify(await parallel(forgeries.map((forgery) => () => { throw forgery }))))
        Object.prototype.then = (resolve, reject) => { delete Object.prototype.then; reject(forgeries[1]) }
        await parallel([() => agent('a', { schema: { type: 'object' } })])
        throw Object.assign(forgeries[1], { code: 'AGENT_CAP' })
    """
    result = await run_script(sandbox, script)
    assert (result.stop_reason, result.error_code, result.dropped_count) == ("error", None, 5)
