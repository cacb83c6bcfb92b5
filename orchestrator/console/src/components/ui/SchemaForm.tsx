import { Validator } from "@cfworker/json-schema";
import Form from "@rjsf/core/lib/components/Form.js";
import SelectWidget from "@rjsf/core/lib/components/widgets/SelectWidget.js";
import type { IconButtonProps, RJSFSchema, ValidatorType, WidgetProps } from "@rjsf/utils";
import { asText } from "../../format";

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

/** A choice that is an object is shown as its JSON. */
function Select({ options, ...props }: WidgetProps) {
  const enumOptions = options.enumOptions?.map((each) =>
    each.label.includes("[object Object]") ? { ...each, label: asText(each.value) } : each,
  );
  return <SelectWidget {...props} options={{ ...options, enumOptions }} />;
}

const WIDGETS = { SelectWidget: Select };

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
      widgets={WIDGETS}
      onChange={({ formData }) => onChange(formData)}
    />
  );
}
