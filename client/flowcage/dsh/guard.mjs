// @ts-check
// A patch fits one profile. Under another, or with a preset that was added later, dsh's own engine would run the
// scripts, and nobody would notice.

export const name = "flowcage-guard";
export const inject = ["tools"];

const RUN_SCRIPTS = ["workflow", "ralph"];
const REFUSAL = "this agent's workflows would not run in flowcage, so none may run: " +
  "the user must write the patch again for this profile, with `flowcage dsh patch`";

/**
 * @param {{
 *   tools: { guard(check: (call: { name: string, agent?: object }) => string | undefined): void },
 *   get(service: string): any,
 * }} ctx
 */
export function apply(ctx) {
  ctx.tools.guard(({ name, agent }) => {
    if (!RUN_SCRIPTS.includes(name) || !agent) return undefined;
    const engine = ctx.get("agentPresets")?.serviceFor(agent, "workflowEngine") ?? ctx.get("workflowEngine");
    return engine && !engine.isFlowcage ? REFUSAL : undefined;
  });
}
