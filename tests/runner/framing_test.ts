import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { Deframer, frame } from "../../runner_image/framing.ts";
import { randomText, seeded } from "./support.ts";

Deno.test("a frame is a zero, the length in bytes, and the message", () => {
  assert.deepEqual([...frame("é")], [0, 0, 0, 0, 2, 0xc3, 0xa9]);
});

Deno.test("each message comes out with its last byte, however the bytes are cut", () => {
  const pick = seeded(2);
  for (let round = 0; round < 300; round++) {
    const messages = Array.from({ length: 1 + pick(8) }, () => randomText(pick, pick(3) && pick(300)));
    const bytes = Buffer.concat(messages.map(frame));
    let end = 0;
    const ends = messages.map((message) => end += frame(message).length);
    const [deframer, received, longest] = [new Deframer(), [] as string[], [1, 7, 2000][pick(3)]];
    for (let at = 0; at < bytes.length;) {
      received.push(...deframer.push(bytes.subarray(at, at += 1 + pick(longest))));
      assert.equal(received.length, ends.filter((end) => end <= at).length);
    }
    assert.deepEqual(received, messages);
  }
});
