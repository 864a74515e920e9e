// `crypto`: random values, which a journalled run repeats, and digests.
import type { Web } from "./web.ts";

export function installCrypto({ ask, webError, bytesOf }: Web): void {
  const MOST_BYTES = 65536;
  const randomBytes = (count: number) => Uint8Array.fromHex(ask("randomBytes", count) as string);

  function randomUUID(): string {
    const bytes = randomBytes(16);
    // The marks of version 4.
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    return bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  }

  function getRandomValues(array: ArrayBufferView): ArrayBufferView {
    if (!/^(Big)?(Int|Uint)/.test(Reflect.get(Object(array), Symbol.toStringTag))) {
      throw webError("TypeMismatchError", "getRandomValues() needs an array of integers, such as a Uint8Array");
    }
    const bytes = bytesOf(array);
    if (bytes.length > MOST_BYTES) {
      throw webError("QuotaExceededError", `getRandomValues() fills at most ${MOST_BYTES} bytes`);
    }
    bytes.set(randomBytes(bytes.length));
    return array;
  }

  // It settles at once, since a turn must not depend on how long anything takes.
  // deno-lint-ignore require-await
  async function digest(algorithm: string | { name: string }, data: unknown): Promise<ArrayBuffer> {
    const name = typeof algorithm === "string" ? algorithm : `${algorithm?.name}`;
    const hex = ask("digest", name, bytesOf(data).toHex());
    if (hex === undefined) throw webError("NotSupportedError", "digest() knows SHA-1, SHA-256, SHA-384 and SHA-512");
    return Uint8Array.fromHex(hex as string).buffer;
  }

  Object.assign(globalThis, { crypto: { randomUUID, getRandomValues, subtle: { digest } } });
}
