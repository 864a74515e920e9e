// The baseline W: a bare worker_threads + vm engine. One message each way per call, no checks, no isolation.
// For each line of stdin, a script as a JSON string, it prints the milliseconds from start to result, and the value.
import { createInterface } from "node:readline";
import vm from "node:vm";
import { isMainThread, parentPort, Worker, workerData } from "node:worker_threads";

const SLOTS = 16;

function runOnWorker(script) {
  const started = performance.now();
  const worker = new Worker(new URL(import.meta.url), { workerData: script });
  return new Promise((resolve, reject) => {
    worker.on("error", reject);
    worker.on("message", async (message) => {
      if ("prompt" in message) return worker.postMessage({ id: message.id, text: "echo:" + message.prompt });
      const ms = performance.now() - started;
      await worker.terminate();
      resolve({ ms, value: message.value });
    });
  });
}

async function runScript(script) {
  const answers = new Map();
  const waiting = [];
  let [lastId, running] = [0, 0];
  parentPort.on("message", ({ id, text }) => answers.get(id)(text));
  async function agent(prompt) {
    if (running === SLOTS) await new Promise((resolve) => waiting.push(resolve));
    else running++;
    const id = ++lastId;
    parentPort.postMessage({ id, prompt });
    const text = await new Promise((resolve) => answers.set(id, resolve));
    if (waiting.length) waiting.shift()();
    else running--;
    return text;
  }
  const parallel = (thunks) => Promise.all(thunks.map((thunk) => thunk()));
  parentPort.postMessage({ value: await vm.runInNewContext(`(async () => {${script}\n})()`, { agent, parallel }) });
}

if (isMainThread) {
  for await (const line of createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await runOnWorker(JSON.parse(line))));
  }
} else {
  await runScript(workerData);
}
