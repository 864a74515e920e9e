// The part of JSON Schema that the `harness` dialect accepts.
type Node = Record<string, unknown>;

const SCALARS: Record<string, (value: unknown) => boolean> = {
  string: (value) => typeof value === "string",
  number: (value) => typeof value === "number",
  integer: Number.isInteger,
  boolean: (value) => typeof value === "boolean",
  null: (value) => value === null,
};
const TYPES = ["object", "array", ...Object.keys(SCALARS)];
const ANNOTATIONS = ["title", "description", "default", "examples"];
const TYPES_OF_KEYWORD = new Map([
  ["properties", ["object"]],
  ["required", ["object"]],
  ["additionalProperties", ["object"]],
  ["items", ["array"]],
  ["enum", Object.keys(SCALARS)],
  ["const", Object.keys(SCALARS)],
]);
export const KEYWORDS = ["type", "oneOf", ...TYPES_OF_KEYWORD.keys(), ...ANNOTATIONS];

const isNode = (value: unknown): value is Node => typeof value === "object" && value !== null && !Array.isArray(value);

/** Every fault of `schema`, each as "path: what is wrong". */
export function subsetFaults(schema: unknown): string[] {
  const faults: string[] = [];
  if (isNode(schema) && schema.type !== "object") faults.push("type: the root must have type 'object'");
  visit(schema, "", faults);
  return faults;
}

function visit(node: unknown, path: string, faults: string[]): void {
  if (!isNode(node)) return void faults.push(`${path || "the schema"}: must be an object`);
  for (const [keyword, value] of Object.entries(node)) {
    const here = path ? `${path}.${keyword}` : keyword;
    const problem = placementProblem(node, keyword) ?? valueProblem(node, keyword, value);
    if (problem) faults.push(`${here}: ${problem}`);
    else if (keyword === "items") visit(value, here, faults);
    else if (keyword === "oneOf") (value as unknown[]).forEach((child, at) => visit(child, `${here}[${at}]`, faults));
    else if (keyword === "properties") {
      for (const [name, child] of Object.entries(value as Node)) visit(child, `${here}.${name}`, faults);
    }
  }
}

function placementProblem(node: Node, keyword: string): string | undefined {
  if (!KEYWORDS.includes(keyword)) return "is not supported";
  if (ANNOTATIONS.includes(keyword) || keyword === "oneOf") return;
  if ("oneOf" in node) return "cannot stand beside oneOf";
  const types = TYPES_OF_KEYWORD.get(keyword);
  if (types && !types.includes(node.type as string)) return `needs type ${types.join(" or ")}`;
}

function valueProblem(node: Node, keyword: string, value: unknown): string | undefined {
  const unless = (ok: boolean, problem: string) => ok ? undefined : problem;
  switch (keyword) {
    case "type":
      return unless(TYPES.includes(value as string), `must be one of ${TYPES.join(", ")}`);
    case "title":
    case "description":
      return unless(typeof value === "string", "must be a string");
    case "properties":
      return unless(isNode(value), "must be an object");
    case "additionalProperties":
      return unless(typeof value === "boolean", "must be true or false");
    case "oneOf":
      return unless(Array.isArray(value) && value.length >= 2, "must list two or more schemas");
    case "required": {
      if (!Array.isArray(value) || !value.every(SCALARS.string)) return "must be a list of names";
      const declared = isNode(node.properties) ? node.properties : {};
      const missing = value.filter((name) => !Object.hasOwn(declared, name));
      return unless(!missing.length, `names what properties does not declare: ${missing.join(", ")}`);
    }
    case "enum": {
      const fits = Array.isArray(value) && value.length > 0 && value.every(SCALARS[node.type as string]);
      return unless(fits, `must be a non-empty list of ${node.type} values`);
    }
    case "const":
      if (!SCALARS[node.type as string](value)) return `must be of type ${node.type}`;
      return unless(!Array.isArray(node.enum) || node.enum.includes(value), "must be one of enum");
  }
}
