import { useState } from "react";
import { useAction } from "../api/actions";
import { post, Refusal } from "../api/client";
import { useToolSets } from "../api/queries";
import type { Fault, ToolSet } from "../api/types";
import { TryTool } from "../components/tools/TryTool";
import { Fold } from "../components/ui/Fold";
import { Heading } from "../components/ui/Heading";
import { Loaded, Problem } from "../components/ui/Loaded";
import { Fields, type Spec } from "../design/Field";
import type { Keys } from "../design/source";
import { href, usePlace } from "../router";

const SET: Spec[] = [
  { key: "toolSetName", label: "Tool set's name" },
  { key: "description", label: "What it is for" },
];
const TOOL: Spec[] = [
  { key: "name", label: "Tool's name" },
  { key: "description", label: "What it does" },
  { key: "method", label: "Method", kind: ["POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"], hint: "GET" },
  { key: "url", label: "URL", hint: "{{config.BaseUrl}}/items/{{args.id}}" },
  { key: "headers", label: "Headers", kind: "json", hint: '{"Authorization": "Bearer {{config.ApiToken}}"}' },
  { key: "body", label: "Body", kind: "json", hint: '{"count": "{{args.count}}"}' },
  { key: "bodyType", label: "Sent as", kind: ["form", "multipart", "text", "binary"], hint: "json" },
  { key: "timeout", label: "Timeout", hint: "30s" },
  { key: "responseMapping", label: "Part of the response", hint: "$.items" },
  { key: "effect", label: "Effect", kind: ["ONCE"], hint: "May be repeated" },
];
const STYLES = ["simple", "label", "matrix", "form", "spaceDelimited", "pipeDelimited", "deepObject", "json", "file"];
const PARAMETER: Spec[] = [
  { key: "name", label: "Parameter" },
  { key: "description", label: "Meaning" },
  { key: "type", label: "Type", kind: ["integer", "number", "boolean", "array", "object"], hint: "string" },
  { key: "in", label: "Goes in", kind: ["path", "query", "header", "cookie", "body"] },
  { key: "style", label: "Style", kind: STYLES },
  { key: "required", label: "Required", kind: "flag" },
];
const NEW_TOOL = { name: "", url: "{{config.BaseUrl}}/" };

const listIn = (keys: Keys, name: string) => (keys[name] ?? []) as Keys[];

export function ToolEditor() {
  const { name } = usePlace().params;
  return (
    <Loaded query={useToolSets()}>
      {({ items }) => <Form key={name} sets={items} stored={items.find((each) => each.name === name)} />}
    </Loaded>
  );
}

function Form({ sets, stored }: { sets: ToolSet[]; stored?: ToolSet }) {
  const [document, setDocument] = useState<Keys>(stored?.document ?? { tools: [NEW_TOOL] });
  const [saved, setSaved] = useState({ document, set: stored });
  const save = useAction(async () =>
    setSaved({ document, set: await post<ToolSet>(["toolsets", `${document.toolSetName}`], document, {}, "PUT") }),
  );
  const faults = save.error instanceof Refusal ? save.error.faults : [];
  const tools = listIn(document, "tools");
  const setTools = (now: Keys[]) => setDocument({ ...document, tools: now });
  const live = saved.document === document ? saved.set : undefined;
  const replaced = sets.find((each) => each.name === document.toolSetName)?.version;
  return (
    <>
      <Heading
        title={stored ? `Edit ${stored.name}` : "New HTTP tools"}
        above={<a href={href(["tools"])}>Tool sets</a>}
      >
        <button
          type="button"
          className="primary"
          disabled={!document.toolSetName || !!live || save.isPending}
          onClick={() => save.mutate(null)}
        >
          {live ? `Version ${live.version} is saved` : replaced ? `Save as version ${replaced + 1}` : "Save"}
        </button>
      </Heading>
      <Problem error={save.error} />
      {live?.obstacles.map((obstacle) => (
        <div key={obstacle} className="notice wait">
          The server's settings need a change: {obstacle}
        </div>
      ))}
      <div className="card columns">
        <Fields
          specs={SET}
          of={document}
          path=""
          faults={faults}
          onChange={(key, value) => setDocument({ ...document, [key]: value })}
        />
      </div>
      {[...tools.entries()].map(([place, tool]) => {
        const tried = live?.tools?.[place];
        return (
          <Fold
            key={`${place} of ${tools.length}`}
            className="card"
            isOpen={tools.length < 4 || place === tools.length - 1}
            summary={<h2>{`${tool.name || "A new tool"}`}</h2>}
          >
            <Tool
              tool={tool}
              path={`tools[${place}]`}
              faults={faults}
              onChange={(now) => setTools(tools.with(place, now))}
            />
            <button type="button" className="link" onClick={() => setTools(tools.toSpliced(place, 1))}>
              Remove the tool
            </button>
            <div className="well stack tight">
              {live && tried ? (
                <TryTool setName={live.name} tool={tried} />
              ) : (
                <span className="muted">Save it to try it.</span>
              )}
            </div>
          </Fold>
        );
      })}
      <button type="button" className="link" onClick={() => setTools([...tools, NEW_TOOL])}>
        Add a tool
      </button>
    </>
  );
}

function Tool({
  tool,
  path,
  faults,
  onChange,
}: {
  tool: Keys;
  path: string;
  faults: Fault[];
  onChange(tool: Keys): void;
}) {
  const parameters = listIn(tool, "parameters");
  const setParameters = (now: Keys[]) => onChange({ ...tool, parameters: now });
  return (
    <>
      <div className="pair-up">
        <Fields
          specs={TOOL}
          of={tool}
          path={path}
          faults={faults}
          onChange={(key, value) => onChange({ ...tool, [key]: value })}
        />
      </div>
      {[...parameters.entries()].map(([place, parameter]) => (
        <div key={`${place} of ${parameters.length}`} className="well parameter">
          <Fields
            specs={PARAMETER}
            of={parameter}
            path={`${path}.parameters[${place}]`}
            faults={faults}
            onChange={(key, value) => setParameters(parameters.with(place, { ...parameter, [key]: value }))}
          />
          <button type="button" className="link" onClick={() => setParameters(parameters.toSpliced(place, 1))}>
            Remove
          </button>
        </div>
      ))}
      <button type="button" className="link" onClick={() => setParameters([...parameters, { name: "" }])}>
        Add a parameter
      </button>
    </>
  );
}
