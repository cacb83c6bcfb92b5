import { Validator } from "@cfworker/json-schema";
import Form from "@rjsf/core/lib/components/Form.js";
import type { IconButtonProps, RJSFSchema, ValidatorType } from "@rjsf/utils";

/** It only chooses among a schema's alternatives: the server judges the value. Ajv would need `eval`. */
const VALIDATOR: ValidatorType = {
  validateFormData: () => ({ errors: [], errorSchema: {} }),
  rawValidation: () => ({}),
  isValid(schema, value, root) {
    try {
      const whole = structuredClone({ $defs: root.$defs, definitions: root.definitions, ...schema });
      return new Validator(whole as object, "2020-12").validate(value).valid;
    } catch {
      return false;
    }
  },
};

const button =
  (text: string) =>
  ({ onClick, disabled }: IconButtonProps) => (
    <button type="button" className="link" onClick={onClick} disabled={disabled}>
      {text}
    </button>
  );

const TEMPLATES = {
  ButtonTemplates: {
    AddButton: button("Add"),
    RemoveButton: button("Remove"),
    MoveUpButton: button("Up"),
    MoveDownButton: button("Down"),
    SubmitButton: () => null,
  },
};

interface Props {
  id: string;
  schema: object;
  value: unknown;
  onChange(value: unknown): void;
}

export default function SchemaForm({ id, schema, value, onChange }: Props) {
  return (
    <Form
      tagName="div"
      idPrefix={id}
      schema={schema as RJSFSchema}
      formData={value}
      validator={VALIDATOR}
      templates={TEMPLATES}
      onChange={({ formData }) => onChange(formData)}
    />
  );
}
