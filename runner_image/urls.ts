// The outside half of the context's `URL` and `URLSearchParams`: strings in, JSON out.
const PARTS = "href origin protocol username password host hostname port pathname search hash".split(" ");

export function resolveUrl(input: string, base?: string, part?: string, value?: string): string | undefined {
  const url = URL.parse(part === "href" ? value! : input, base);
  if (!url) return undefined;
  if (part) Reflect.set(url, part, value);
  return JSON.stringify(Object.fromEntries(PARTS.map((name) => [name, Reflect.get(url, name)])));
}

export function runQuery(search: string, method: string, valuesJson: string): string {
  const params = new URLSearchParams(search);
  const before = params.toString();
  const [first = "undefined", second] = JSON.parse(valuesJson);
  const value = method === "entries" ? [...params] : Reflect.get(params, method).call(params, first, second);
  return JSON.stringify({ value, changed: params.toString() === before ? null : params.toString() });
}
