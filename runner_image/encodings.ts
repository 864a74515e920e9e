// The outside half of the context's encoders and digests. Bytes cross as hex, and `undefined` stands for a refusal.
import process from "node:process";

function unlessRefused<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}

export const encodeBase64 = (text: string) => unlessRefused(() => btoa(text));
export const decodeBase64 = (text: string) => unlessRefused(() => atob(text));
export const encodeText = (text: string) => new TextEncoder().encode(text).toHex();

export function digest(algorithm: string, hex: string): string | undefined {
  if (!/^SHA-(1|256|384|512)$/i.test(algorithm)) return undefined;
  // Loaded only now: few scripts need it, and every start would pay.
  const { createHash } = process.getBuiltinModule("node:crypto");
  return createHash(algorithm.replace("-", "")).update(Uint8Array.fromHex(hex)).digest("hex");
}

export class TextDecoders {
  /** Only those in the middle of a stream have any state to keep. */
  readonly #streaming = new Map<number, TextDecoder>();

  static encodingOf(label: string): string | undefined {
    return unlessRefused(() => new TextDecoder(label).encoding);
  }

  decode(id: number, settingsJson: string, hex: string, stream: boolean): string | undefined {
    const { encoding, ...options } = JSON.parse(settingsJson);
    const decoder = this.#streaming.get(id) ?? new TextDecoder(encoding, options);
    if (stream) this.#streaming.set(id, decoder);
    else this.#streaming.delete(id);
    return unlessRefused(() => decoder.decode(Uint8Array.fromHex(hex), { stream }));
  }
}
