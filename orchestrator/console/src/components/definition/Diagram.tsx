import { Controls, Handle, type NodeProps, Position, ReactFlow } from "@xyflow/react";
import { useMemo } from "react";
import type { Skeleton } from "../../api/types";
import { type Box, layOut } from "./layout";

const NODES = {
  phase: ({ data, isConnectable }: NodeProps<Box>) => (
    <div className={`node of-phase ${data.isUpright ? "" : "level"}`}>
      <Handle id="in" type="target" position={data.isUpright ? Position.Top : Position.Left} isConnectable={false} />
      <Handle
        id="on"
        type="source"
        position={data.isUpright ? Position.Bottom : Position.Right}
        isConnectable={false}
      />
      <Handle
        id="land"
        type="target"
        position={data.isUpright ? Position.Right : Position.Top}
        isConnectable={isConnectable}
      />
      <Handle
        id="jump"
        type="source"
        position={data.isUpright ? Position.Right : Position.Top}
        isConnectable={isConnectable}
      />
      <strong title={data.name}>{data.name}</strong>{" "}
      <span className="muted" title={data.note}>
        {data.note}
      </span>
    </div>
  ),
  activity: ({ data, isConnectable }: NodeProps<Box>) => (
    <div className={`node of-activity ${data.tone}`}>
      <Handle type="target" position={Position.Top} isConnectable={isConnectable} />
      <Handle type="source" position={Position.Bottom} isConnectable={isConnectable} />
      <strong title={data.name}>{data.name}</strong>
      <span className="muted">{data.note}</span>
    </div>
  ),
};

export default function Diagram({ plan }: { plan: Skeleton }) {
  const { nodes, edges } = useMemo(() => layOut(plan, innerWidth < 860), [plan]);
  return (
    <div className="diagram">
      <ReactFlow
        nodes={nodes}
        edges={edges}
        nodeTypes={NODES}
        nodesDraggable={false}
        nodesConnectable={false}
        elementsSelectable={false}
        fitView
        fitViewOptions={{ maxZoom: 1, minZoom: 0.6 }}
        minZoom={0.2}
      >
        <Controls showInteractive={false} />
      </ReactFlow>
    </div>
  );
}
