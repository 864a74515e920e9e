// The runner: serves one run over stdin and stdout. It has no permission, and needs none.
import { Outbox } from "./outbox.ts";
import { Runner } from "./runner.ts";
import { openStream } from "./stream.ts";

// Deno lets these use the disk or start threads without any permission.
for (const name of ["localStorage", "sessionStorage", "caches", "Worker"]) Reflect.deleteProperty(globalThis, name);

const outbox = new Outbox((frame) => send(frame));
const runner = new Runner(outbox, () => Deno.exit(0));
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  runner.unhandled(event.promise, event.reason);
});
const send = openStream((frame) => runner.receive(frame), () => outbox.resume());
