export const meta = {
  name: "ralph",
  description: "Give one objective to a series of fresh agents, until one reports it complete or blocked",
  whenToUse: "Only on request. args: { objective, maxRounds? }",
};

const MOST_ROUNDS = 256;
const MOST_REPORT_CHARS = 16384;

const { objective, maxRounds = MOST_ROUNDS, ...unknown } = Object(args) === args ? args : { objective: args };
if (Object.keys(unknown).length) throw `ralph takes objective and maxRounds, not ${Object.keys(unknown).join(", ")}`;
if (typeof objective !== "string" || !objective.trim()) throw "ralph needs args.objective, a non-empty string";
if (!Number.isInteger(maxRounds) || maxRounds < 1 || maxRounds > MOST_ROUNDS) {
  throw `maxRounds must be an integer from 1 to ${MOST_ROUNDS}`;
}

const list = (description) => ({ type: "array", items: { type: "string" }, description });
const schema = {
  type: "object",
  properties: {
    status: { type: "string", enum: ["continue", "complete", "blocked"] },
    summary: { type: "string", description: "Where the work stands. Never empty." },
    evidence: list("What you checked, and what it showed. At least one entry if complete."),
    nextSteps: list("For the next agent. At least one entry to continue; none if complete."),
    blocker: { type: "string", description: "What only a person can resolve, if blocked. Otherwise empty." },
  },
  required: ["status", "summary", "evidence", "nextSteps", "blocker"],
  additionalProperties: false,
};

function promptFor(round, previous) {
  return [
    `Objective:\n${objective.trim()}`,
    `This is round ${round} of at most ${maxRounds}. Each round is a new agent, with no memory of the others. ` +
    "The workspace is the record of what has been done: look at it first, and trust it over any report. " +
    "Make real progress, check it, and leave your work in the workspace.",
    previous ? `The report of the previous round:\n${JSON.stringify(previous)}` : "There is no previous report.",
    "End with your own report. Say `continue`, with next steps, while work remains. Say `complete`, with evidence " +
    "and no next steps, only when the whole objective is met. Say `blocked`, with the blocker, only when no agent " +
    "can go on without a person. In any other case leave the blocker empty.",
  ].join("\n\n");
}

function trimmed({ status, summary, evidence, nextSteps, blocker }) {
  const trimAll = (entries) => entries.map((entry) => entry.trim());
  return {
    status,
    summary: summary.trim(),
    evidence: trimAll(evidence),
    nextSteps: trimAll(nextSteps),
    blocker: blocker.trim(),
  };
}

function faultOf(report) {
  const { status, summary, evidence, nextSteps, blocker } = report;
  if (!summary) return "its summary is empty";
  if ([...evidence, ...nextSteps].includes("")) return "an entry of its evidence or nextSteps is empty";
  if (status === "continue" && !nextSteps.length) return "it says continue but has no nextSteps";
  if (status === "complete" && !evidence.length) return "it says complete but has no evidence";
  if (status === "complete" && nextSteps.length) return "it says complete but has nextSteps";
  if (status === "blocked" && !blocker) return "it says blocked but has no blocker";
  if (status !== "blocked" && blocker) return `it says ${status} but has a blocker`;
  if (JSON.stringify(report).length > MOST_REPORT_CHARS) return `it is over ${MOST_REPORT_CHARS} characters`;
  return null;
}

let report = null;
for (let round = 1; round <= maxRounds; round++) {
  const reply = await agent(promptFor(round, report), { label: `round ${round}`, schema });
  const fault = reply && faultOf(trimmed(reply));
  if (!reply || fault) {
    // Strings are thrown, since a stack trace into this file would help nobody.
    throw `round ${round} ${reply ? `gave an invalid report: ${fault}` : "failed"}. ` +
      (report ? `The last good report: ${JSON.stringify(report)}` : "There was no good report before it.");
  }
  report = trimmed(reply);
  log(`round ${round}, ${report.status}: ${report.summary.slice(0, 200)}`);
  if (report.status !== "continue") return { status: report.status, rounds: round, report };
}
return { status: "budget-limited", rounds: maxRounds, report };
