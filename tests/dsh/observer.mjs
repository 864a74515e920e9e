// Writes down every workflow event as dsh's listeners get it, behind a listener that fails.
import { appendFileSync } from "node:fs";

export function apply(ctx, { file }) {
  for (const kind of ["start", "phase", "log", "agent-start", "agent-end", "end"]) {
    ctx.on(`workflow/${kind}`, () => {
      throw new Error("a faulty listener");
    });
    ctx.on(`workflow/${kind}`, (run, payload) => appendFileSync(file, `${JSON.stringify({ kind, run, payload })}\n`));
  }
}
