// The gRPC stream to the host, over stdin and stdout.
import { Buffer } from "node:buffer";
import http2 from "node:http2";
import { Duplex } from "node:stream";
import { Deframer, frame } from "./framing.ts";
import { type HostFrame, METHOD, type RunnerFrame, VERSION } from "./protocol.ts";

const WINDOW_BYTES = 2 << 20;
const UNSENT_BYTES = 1 << 20;
const READ_BYTES = 1 << 16;

function standardStreams(): Duplex {
  const duplex = new Duplex({
    read() {},
    writev(chunks, done) {
      const data = Buffer.concat(chunks.map(({ chunk }) => chunk));
      for (let at = 0; at < data.length;) at += Deno.stdout.writeSync(data.subarray(at));
      done();
    },
  });
  (async () => {
    const buffer = new Uint8Array(READ_BYTES);
    for (let size; (size = await Deno.stdin.read(buffer)) !== null;) duplex.push(Buffer.from(buffer.subarray(0, size)));
  })().finally(() => Deno.exit(0)); // The host is gone, and so is any reason to run.
  return duplex;
}

/** Returns the function that sends. Once that gives false, wait for `drained`. */
export function openStream(receive: (frame: HostFrame) => void, drained: () => void): (frame: RunnerFrame) => boolean {
  const session = http2.connect("http://host", {
    createConnection: standardStreams,
    settings: { initialWindowSize: WINDOW_BYTES, maxFrameSize: 1 << 20 },
    // In MiB. Pending writes count against it, and memory is the sandbox's business.
    maxSessionMemory: 1 << 20,
  });
  session.on("connect", () => session.setLocalWindowSize(WINDOW_BYTES));
  const stream = session.request({
    ":method": "POST",
    ":path": METHOD,
    "content-type": "application/grpc+json",
    "te": "trailers",
    "flowcage-protocol": String(VERSION),
  });
  const deframer = new Deframer();
  stream.on("data", (chunk: Buffer) => {
    for (const message of deframer.push(chunk)) receive(JSON.parse(message));
  });
  stream.on("drain", drained);
  for (const emitter of [session, stream]) {
    emitter.on("error", (error: Error) => {
      console.error(`the stream to the host broke: ${error.message}`);
      Deno.exit(1);
    });
  }
  return (message) => stream.write(frame(JSON.stringify(message))) || stream.writableLength < UNSENT_BYTES;
}
