// What a chat may take beside its messages: limits, a system message, tools and a schema.

import { byId } from "./dom.js";
import { hasProblem, setProblem } from "./problems.js";

const FIELDS = ["limit", "temperature", "system", "tools", "must-call", "schema", "draft"].map(byId);
const place = { type: "object", properties: { city: { type: "string", maxLength: 30 } }, required: ["city"] };
const EXAMPLES = {
  tools: [{ type: "function", function: { name: "get_weather", description: "Today's weather", parameters: place } }],
  schema: place,
};

for (const [id, example] of Object.entries(EXAMPLES)) {
  byId(id).addEventListener("input", () => hasProblem("options") && toolsAndSchema());
  byId(`${id}-example`).addEventListener("click", () => {
    byId(id).value = JSON.stringify(example);
    byId(id).dispatchEvent(new Event("input", { bubbles: true }));
  });
}

const held = (field) => (field.type === "checkbox" ? "checked" : "value");

export const fieldValues = () => Object.fromEntries(FIELDS.map((field) => [field.id, field[held(field)]]));

/** A field that has no value there gets the one with which the page begins. */
export function setFieldValues(values) {
  for (const field of FIELDS) field[held(field)] = values[field.id] ?? field.defaultValue;
  setProblem("options", null);
}

/** An empty box shows what the model then uses. */
export function showDefaults({ temperature, max_tokens: limit } = {}) {
  const shown = (value, unset) => (value === undefined ? "default" : (value ?? unset));
  byId("temperature").placeholder = shown(temperature, "host's");
  byId("limit").placeholder = shown(limit, "none");
}

const numberIn = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);

export const sampling = () => ({ max_tokens: numberIn("limit"), temperature: numberIn("temperature") });

export const systemMessages = () => (byId("system").value ? [{ role: "system", content: byId("system").value }] : []);

/** As a request's parameters. Null if one is not JSON, and then the page says so. */
export function toolsAndSchema({ leadsToFault = false } = {}) {
  const values = {};
  for (const field of Object.keys(EXAMPLES).map(byId)) {
    try {
      values[field.id] = field.value.trim() ? JSON.parse(field.value) : undefined;
    } catch (error) {
      setProblem("options", { message: `What is under ${field.ariaLabel} is not JSON: ${error.message}` });
      if (leadsToFault) {
        field.closest("details").open = true;
        field.focus();
      }
      return null;
    }
  }
  setProblem("options", null);
  const { tools, schema } = values;
  return {
    tools: tools && [tools].flat(),
    tool_choice: tools && byId("must-call").checked ? "required" : undefined,
    response_format: schema && { type: "json_schema", json_schema: { name: "answer", schema } },
  };
}
