// Makes failing tests pass, without changing them. The run completes only if they pass.
//   flowcage run fix
//   flowcage run fix --args '{"test": "pytest tests/test_cart.py", "maxRounds": 5}'
//   flowcage apply RUN
export const meta = {
  name: 'fix',
  description: 'Change the code until its tests pass',
  whenToUse: 'When tests fail, and the code is at fault. args: { test?, maxRounds?, mayEdit? }',
  phases: [{ title: 'Test' }, { title: 'Fix' }],
}

// Tests, their data, and the files that decide which tests run.
const TEST_FILES = [
  /(^|\/)(tests?|specs?|__tests__|__snapshots__|__mocks__|testdata|fixtures|\.cargo)\//i,
  /(^|[/._-])tests?\.[^/]+$|[._-]spec\.[^/]+$|(^|\/)test[_-][^/]+$|Tests?\.\w+$|\.(snap|mk)$/,
  /(^|\/)(conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|Cargo\.toml|go\.(mod|work))$/,
  /(^|\/)(package\.json|\.npmrc|\.mocharc[^/]*|(jest|vitest|vite)\.config\.\w+|(GNUm|M|m)akefile|CMakeLists\.txt)$/,
  /^(pytest|unittest|sitecustomize)(\.py$|\/)/,
]
// Tests inside a source file, and ways to skip one from there.
const INLINE_TESTS = {
  rs: /^([ \t]*)#\[(cfg\(test\)|(\w+::)?test\b.*)\](\s*(mod|use) .*;|[^]*?^\1\})|#\[ignore.*|\/\/[/!] ?```[^]*?```/gm,
  py: /^[ \t]*>>> .*(\n(?!\s*$|.*""").*)*|pytest\.(skip|xfail|exit)|SkipTest/gm,
}
// Signs that a runner could not start, found no test, or lacks the network for its dependencies.
const NOT_RUN = [
  /: No module named \w+$|^ERROR: (usage:|file or directory not found)|^=* ?no tests ran in|^Ran 0 tests/m,
  /^make.*(Error 12[67]$|No rule to make target .[\w-]+.\. )|^npm (error|ERR!) (Missing script|code ENOENT)/m,
  /^error: (failed to (get|download|load source)|no matching package|could not find `Cargo|rustup could not)/m,
  /^(go: |\S+\.go:\d+:\d+: ).*(dial tcp|lookup disabled|missing go\.sum|requires go >=)/m,
  /\beval: .*(syntax error|unexpected EOF)/i,
]
const MISSING_MODULE = /Error.*: (?:No module named|Cannot find (?:module|package)) '(\w[\w-]*|@[\w./-]+)'/
// The lines in which pytest, Cargo, Jest, Vitest, Mocha and TAP say how many tests passed, and unittest how many ran.
const TOTALS =
  /^(=+ |test result: \w+\. | *Tests:? +| *)\d+ (passed|passing|failed|errors? in)\b.*|^[#ℹ] pass +\d+|^Ran \d+ test/gm
const FAILED = /(\d+) fail(?:ed|ing)\b|^[#ℹ] fail +(\d+)|(?:failures|errors)=(\d+)/gm
const SKIPPED = /(\d+) (?:skipped|xfailed|ignored|pending)\b|^[#ℹ] skipped +(\d+)|skipped=(\d+)/gm

// Arguments are checked before anything is paid for. A thrown string is shown with no stack trace.
const USAGE = 'fix takes {"test": "a shell command", "maxRounds": 3, "mayEdit": ["a file or folder"]}, all optional'
const isText = (value) => typeof value === 'string' && value.trim() !== ''
const given = typeof args === 'string' ? { test: args } : args ?? {}
if (typeof given !== 'object' || Array.isArray(given)) throw USAGE
const { test, maxRounds = 3, mayEdit = [], ...unknown } = given
if (Object.keys(unknown).length) throw `unknown argument ${Object.keys(unknown).join(', ')}: ${USAGE}`
if (test !== undefined && !isText(test)) throw `test is not a command: ${USAGE}`
if (!Number.isInteger(maxRounds) || maxRounds < 1) throw `maxRounds is not a whole number above 0: ${USAGE}`
if (!Array.isArray(mayEdit) || !mayEdit.every(isText)) throw `mayEdit is not a list of paths: ${USAGE}`

// All text that goes into a command is quoted.
const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`
const succeeds = async (command) => (await sh(command)).exitCode === 0
// A resume may repeat a command. With its parent's date, the commit then gets the same id again.
const COMMIT = 'at=$(git log -1 --format=%cI) && GIT_COMMITTER_DATE=$at git commit -q --allow-empty --date=$at -m fix'

async function output(command) {
  const { exitCode, stdout, stderr } = await sh(command)
  if (exitCode !== 0) throw `a command of the workflow failed: ${command.slice(0, 200)}\n${stderr}`
  return stdout
}

async function findTestCommand() {
  // This prints a command for each language that has tests here, and otherwise falls back on make.
  const found = await output(`has() { git ls-files -- "$@" | grep -q .; }
    python_tests() {
      has 'test*.py' '*/test*.py' '*_test.py' || return 0
      if python3 -c 'import pytest' || git grep -qE '^(async )?def test|pytest' -- '*.py'; then echo 'python3 -m pytest'
      elif [ -d tests ] && [ ! -f tests/__init__.py ]; then echo 'python3 -m unittest discover -s tests'
      else echo 'python3 -m unittest'; fi
    }
    node_tests() {
      grep -s '"test" *:' package.json | grep -qv 'no test specified' || return 0
      # What follows the tests, such as an audit or an upload, tends to need the network.
      if grep -q '"posttest"' package.json; then echo 'npm run pretest --if-present && npm test --ignore-scripts'
      else echo 'npm test'; fi
    }
    make_tests() {
      for target in test check; do
        grep -qs "^$target *:" GNUmakefile makefile Makefile && echo "make $target" && return
      done
    }
    {
      has pyproject.toml setup.py setup.cfg pytest.ini tox.ini && python_tests
      has Cargo.toml && echo 'cargo test --workspace --no-fail-fast'
      has go.mod && has '*_test.go' && echo 'go test ./...'
      node_tests
    } | grep . || make_tests || python_tests`)
  const commands = found.split('\n').filter(Boolean)
  if (commands.length === 1) return commands[0]
  const choices = (commands.length ? commands : ['COMMAND']).map((test) => `--args '${JSON.stringify({ test })}'`)
  throw `${commands.length ? 'there are several kinds of tests' : 'no tests were found'}: give ${choices.join(' or ')}`
}

// Only the end of the output is kept, since sh() throws if there is too much. What the tests wrote is then undone.
async function runTests(command) {
  const { exitCode, stdout } = await sh(`log=$(mktemp); export CI=1 NO_COLOR=1 PYTHONDONTWRITEBYTECODE=1
    (eval ${quote(command)}) >"$log" 2>&1; code=$?; tail -c 1000000 "$log"; rm -f "$log"; exit $code`)
  await output('git add --all && git reset -q --hard')
  const counts = stdout.match(TOTALS)?.map((line) => Number(line.match(/\d+(?= pass)|(?<=(pass|Ran) +)\d+/)?.[0] ?? 0))
  const passed = counts?.reduce((sum, count) => sum + count) ?? null
  const [failed, skipped] = [FAILED, SKIPPED].map((pattern) => {
    return [...stdout.matchAll(pattern)].reduce((sum, [, ...numbers]) => sum + Number(numbers.find(Boolean)), 0)
  })
  return { exitCode, passed, failed, skipped, stdout, ending: exitCode === 124 ? 'They timed out.' : stdout.slice(-8000) }
}

// Tests that cannot run are no job for a model, which would only find a way around them.
async function whyNotRun({ exitCode, passed, stdout }) {
  if (exitCode === 124) return 'it took longer than command_timeout_ms, which is set under [workspace] in flowcage.toml'
  if (exitCode === 126 || exitCode === 127) return 'a program is missing'
  if (exitCode === 0) return passed === 0 ? 'it ran no test' : null
  if (!passed && NOT_RUN.some((sign) => sign.test(stdout))) return 'it stopped before the first test'
  const name = stdout.match(MISSING_MODULE)?.[1]
  const manifests = "pyproject.toml setup.py setup.cfg '*requirements*.txt' package.json"
  return name && await succeeds(`git grep -qiwF -e ${quote(name)} -- ${manifests}`) ? `${name} is not installed` : null
}

async function changesTests(file, branch, command) {
  if (mayEdit.some((path) => `${file}/`.startsWith(path.replace(/^\.\//, '').replace(/\/?$/, '/')))) return false
  const named = command.split(/[\s;&|<>()'"]+/).map((word) => word.replace(/^\.\//, ''))
  if (named.includes(file) || TEST_FILES.some((pattern) => pattern.test(file))) return true
  const kind = file.match(/\.(rs|py)$/)?.[1]
  if (!kind) return false
  const testsIn = async (commit) => (await sh(`git show ${quote(`${commit}:${file}`)}`)).stdout.match(INLINE_TESTS[kind])
  return String(await testsIn('HEAD')) !== String(await testsIn(branch))
}

// Takes a child's work from its worktree's branch into the checkout, but for its changes to tests.
async function takeWork(command) {
  const taken = [], refused = []
  const branches = await output("git for-each-ref --contains HEAD --format='%(refname:lstrip=2)' refs/heads/flowcage")
  for (const branch of branches.split('\n').filter(Boolean)) {
    const files = await output(`git diff -z --name-only --no-renames HEAD ${quote(branch)} --`)
    const allowed = []
    for (const file of files.split('\0').filter(Boolean)) {
      if (await changesTests(file, branch, command)) refused.push(file)
      else allowed.push(file)
    }
    const restore = `git --literal-pathspecs restore -SW --source=${quote(branch)} -- ${allowed.map(quote).join(' ')}`
    if (allowed.length) await output(`${restore} && ${COMMIT}`)
    await output(`git branch -qD ${quote(branch)}`)
    taken.push(...allowed)
  }
  return { taken, refused }
}

phase('Test')
// This commit is only in the run's copy, and on no branch. Each worktree starts from it, or from the last round's.
await output(`git checkout -q --detach && git add --all && ${COMMIT}`)
const command = test ?? await findTestCommand()
log(`the tests: ${command}`)
const first = await runTests(command)
const obstacle = await whyNotRun(first)
if (obstacle) {
  throw `the tests could not run with \`${command}\`: ${obstacle}. Install what they need and start a new run, ` +
    `or give another "test". \`flowcage doctor --workspace . --shell --test COMMAND\` tells more.\n` +
    first.stdout.slice(-2000).trim()
}
if (first.exitCode === 0) return { status: 'passing', test: command, rounds: [] }

phase('Fix')
const schema = {
  type: 'object',
  required: ['summary', 'blocked'],
  properties: {
    summary: { type: 'string', maxLength: 2000, description: 'The cause and your change, or what blocks you' },
    blocked: { type: 'boolean', description: 'Whether no change to the code can help' },
  },
}
const rounds = []
let last = first
while (rounds.length < maxRounds && !rounds.at(-1)?.blocked) {
  const prompt = `The tests fail. Find the cause in the code, and fix it. Run them at the top of the repository, with:
${command}

Do not add, change, skip or delete a test, nor a file that sets up the tests or the build: such a file is refused, with
all your changes to it.${mayEdit.length ? ` The exceptions are ${JSON.stringify(mayEdit)}.` : ''} Do not make the code \
recognise the tests. What you install is not kept.
If a test is wrong, or the tests lack a program, a package or the network, say that you are blocked.
${rounds.length ? `\nThe earlier rounds, whose changed files you have:\n${JSON.stringify(rounds)}\n` : ''}
The output ends:\n${last.ending}`
  // In a worktree, a child cannot make the tests pass by changing what no patch holds, such as an installed package.
  const reply = await agent(prompt, { label: `round ${rounds.length + 1}`, isolation: 'worktree', cwd: '.', schema })
  const { taken, refused } = await takeWork(command)
  const { summary, blocked } = reply ?? { summary: 'The child failed.', blocked: false }
  rounds.push({ summary, blocked, changed: taken, refused })
  if (!taken.length) continue
  // The script runs the tests itself, and takes no child's word for them.
  last = await runTests(command)
  if (last.exitCode !== 0) continue
  // Code can also end the runner early, with the exit code 0.
  const ranAll = first.passed === null ? last.passed !== 0 : last.passed >= Math.max(first.passed, 1)
  // Or it can have a failing test skipped.
  const skipsMore = last.skipped > first.skipped && last.passed < first.passed + first.failed
  if (ranAll && !skipsMore) return { status: 'fixed', test: command, rounds }
  last.ending += `\nThe command succeeds, but it has left tests out: ${last.passed ?? 0} passed, and ${last.skipped} were skipped.`
}

// Throwing gives the exit code 1, so that nobody takes this for a success.
const account = rounds.map(({ summary, refused }, index) => {
  const note = refused.length ? ` Refused, since "mayEdit" does not list them: ${refused.join(', ')}` : ''
  return `Round ${index + 1}: ${summary}${note}`
})
const why = rounds.at(-1).blocked ? 'the child says that it is blocked' : `maxRounds is ${maxRounds}`
throw [`the tests still fail with \`${command}\`, and ${why}.`, ...account, last.ending.slice(-2000)].join('\n')
