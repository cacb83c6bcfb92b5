// The heavy parts, each loaded when it is first shown.

import { type ComponentType, lazy, Suspense } from "react";
import { Boundary } from "./Boundary";
import { Loading } from "./Loaded";

function later<Props extends object>(load: () => Promise<{ default: ComponentType<Props> }>) {
  const Part = lazy(load);
  return (props: Props) => (
    <Boundary>
      <Suspense fallback={<Loading />}>
        <Part {...props} />
      </Suspense>
    </Boundary>
  );
}

export const Code = later(() => import("./Code"));
export const Markdown = later(() => import("./Markdown"));
export const SchemaForm = later(() => import("./SchemaForm"));
export const Diagram = later(() => import("../definition/Diagram"));
