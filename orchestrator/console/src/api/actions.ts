import { useMutation } from "@tanstack/react-query";
import { refreshAll } from "./live";

/** A command to the server. Whether it is taken or refused, the page then shows how things stand. */
export const useAction = <Input, Result>(work: (input: Input) => Promise<Result>) =>
  useMutation({ mutationFn: work, onSettled: () => void refreshAll() });
