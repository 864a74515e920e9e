// An error with one of the contract's codes. `limit` names the setting that was passed, if any was.
export class Fault extends Error {
  constructor(readonly code: string, message: string, readonly limit = "") {
    super(message);
  }
}

export function tooLarge(what: string, setting: string, limit: number): Fault {
  return new Fault(
    "SIZE_LIMIT",
    `${what} is over the limit ${setting} (${limit}): send less, or raise that limit`,
    setting,
  );
}

export function clip(text: string, length: number): string {
  return (text.length > length ? text.slice(0, length - 1) + "…" : text).toWellFormed();
}
