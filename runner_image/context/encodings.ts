// `btoa`, `atob`, `TextEncoder` and `TextDecoder`. The work is left to Deno's own, which only ever see strings.
import type { Web } from "./web.ts";

export function installEncodings({ ask, webError, bytesOf }: Web): void {
  let decoders = 0;

  const converter = (name: "btoa" | "atob", problem: string) => (text: unknown) => {
    const converted = ask(name, `${text}`);
    if (converted === undefined) throw webError("InvalidCharacterError", `${name}() ${problem}`);
    return converted;
  };

  class TextEncoder {
    get encoding(): string {
      return "utf-8";
    }
    encode(text: unknown = ""): Uint8Array {
      return Uint8Array.fromHex(ask("encodeText", `${text}`) as string);
    }
    encodeInto(text: unknown, target: Uint8Array): { read: number; written: number } {
      const bytes = this.encode(text);
      let written = Math.min(bytes.length, target.length);
      // Back to the start of a character.
      while (bytes[written] >> 6 === 0b10) written--;
      const whole = bytes.subarray(0, written);
      target.set(whole);
      return { read: new TextDecoder("utf-8", { ignoreBOM: true }).decode(whole).length, written };
    }
  }

  class TextDecoder {
    readonly #id = decoders++;
    readonly encoding: string;
    readonly fatal: boolean;
    readonly ignoreBOM: boolean;

    constructor(label: unknown = "utf-8", options?: TextDecoderOptions) {
      this.encoding = ask("encodingOf", `${label}`) as string;
      if (this.encoding === undefined) throw new RangeError(`TextDecoder does not know the encoding '${label}'`);
      this.fatal = !!options?.fatal;
      this.ignoreBOM = !!options?.ignoreBOM;
    }
    decode(input: unknown = new Uint8Array(), options?: TextDecodeOptions): string {
      const { encoding, fatal, ignoreBOM } = this;
      const settings = JSON.stringify({ encoding, fatal, ignoreBOM });
      const text = ask("decodeText", this.#id, settings, bytesOf(input).toHex(), !!options?.stream);
      if (text === undefined) throw new TypeError(`the bytes are not valid ${encoding}`);
      return text as string;
    }
  }

  Object.assign(globalThis, {
    btoa: converter("btoa", "takes only Latin-1; for other text use new TextEncoder().encode(text).toBase64()"),
    atob: converter("atob", "was given text that is not base64"),
    TextEncoder,
    TextDecoder,
  });
}
