//! Plays the SDKs' scenario from Rust, on the surface that they wrap. See `tests/sdk/README.md`.

use std::collections::HashMap;
use std::time::Duration;

use cloche_ffi::{Event, Kind, Operation, Written};
use serde_json::{Value, json};

const FOREVER: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Player {
    /// The newest sandbox, process and stream of decisions, each with its target.
    newest: HashMap<&'static str, (Operation, String)>,
    progress: Vec<Value>,
}

fn main() {
    let (schema, mut player) = (cloche_ffi::schema(), Player::default());
    for line in std::io::stdin().lines() {
        let reply = match player.play(&schema, &serde_json::from_str(&line.unwrap()).unwrap()) {
            Ok(result) => json!({ "result": result, "progress": std::mem::take(&mut player.progress) }),
            Err(reply) => reply,
        };
        println!("{reply}");
    }
}

impl Player {
    fn play(&mut self, schema: &Value, step: &Value) -> Result<Value, Value> {
        let (call, first) = (step["call"].as_str().unwrap(), &step["arguments"][0]);
        let process = || &self.newest["process"].0;
        match call {
            "process.write" => assert_eq!(process().write_within(&bytes(first), FOREVER), Written::Taken),
            "process.close_stdin" => process().close_input(),
            "process.close" => process().cancel(),
            "process.read_until" => return read_until(process(), first.as_str().unwrap()),
            "sandbox.on_approval" => {
                let target = self.newest["sandbox"].1.clone();
                std::thread::spawn(move || answer_by_path(&target));
            }
            "decisions.next" => {
                let mut decision = value(&next(&self.newest["decisions"].0, FOREVER)?);
                decision.as_object_mut().map(|fields| fields.entry("secrets").or_insert(json!([])));
                return Ok(decision);
            }
            _ => return self.operate(schema, call, step),
        }
        Ok(Value::Null)
    }

    fn operate(&mut self, schema: &Value, call: &str, step: &Value) -> Result<Value, Value> {
        let described = schema["operations"].as_array().unwrap().iter().find(|each| each["name"] == call);
        let described = described.unwrap_or(&Value::Null);
        let names = resolve(schema, &described["request"])["required"].as_array().into_iter().flatten();
        let (mut request, mut attached) = (step["options"].as_object().unwrap().clone(), Vec::new());
        request.extend(
            names
                .map(|name| name.as_str().unwrap().into())
                .zip(step["arguments"].as_array().unwrap().clone()),
        );
        for field in request.values_mut().filter(|field| field.get("$hex").is_some()) {
            attached = bytes(field);
            *field = json!([0, attached.len()]);
        }
        let owner = self
            .newest
            .get(["process", "pool"].into_iter().find(|group| call.starts_with(group)).unwrap_or("sandbox"));
        let operation =
            Operation::start(call, owner.map_or("", |owner| &owner.1), &json!(request).to_string(), attached);
        if call == "files.reader" {
            return Ok(read_until(&operation, "")?["stdout"].take());
        } else if call == "files.writer" {
            operation.write_within(&bytes(&step["arguments"][1]), FOREVER);
            operation.close_input();
        }
        let event = loop {
            match next(&operation, step["cancel_after"].as_f64().map_or(FOREVER, Duration::from_secs_f64))? {
                event if event.kind == Kind::Progress => self.progress.push(value(&event)["step"].take()),
                event => break event,
            }
        };
        let mut result = value(&event);
        let made = match call {
            "create" | "connect" | "pool.take" => "sandbox",
            "pool.create" => {
                self.newest.insert("pool", (operation, result.as_str().unwrap().into()));
                return Ok(Value::Null);
            }
            "sandbox.spawn" | "sandbox.attach" => "process",
            "sandbox.decisions" => "decisions",
            _ => return Ok(with_bytes(schema, &described["result"], result, &event.bytes)),
        };
        self.newest.insert(made, (operation, result["target"].as_str().unwrap_or_default().into()));
        Ok(result["info"].take())
    }
}

fn answer_by_path(sandbox: &str) -> Result<(), Value> {
    let call = |name, request: Value| {
        next(&Operation::start(name, sandbox, &request.to_string(), Vec::new()), FOREVER)
    };
    while let approval @ Value::Object(_) = value(&call("sandbox.next_approval", json!({}))?) {
        let answer = |reply: &str| call("sandbox.answer", json!({ "id": approval["id"], "reply": reply }));
        answer(&approval["path"].as_str().unwrap()[1..]).or_else(|_| answer("deny"))?;
    }
    Ok(())
}

fn next(operation: &Operation, patience: Duration) -> Result<Event, Value> {
    match operation.next_within(patience) {
        None => Err(json!({ "cancelled": true })),
        Some(event) if event.kind == Kind::Error => Err(json!({ "error": value(&event) })),
        Some(event) => Ok(event),
    }
}

fn read_until(operation: &Operation, text: &str) -> Result<Value, Value> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while text.is_empty() || !String::from_utf8_lossy(&stdout).contains(text) {
        match next(operation, FOREVER)? {
            Event { kind: Kind::Stdout, bytes, .. } => stdout.extend(bytes),
            Event { kind: Kind::Stderr, bytes, .. } => stderr.extend(bytes),
            _ => break,
        }
    }
    Ok(json!({ "stdout": hex(&stdout), "stderr": hex(&stderr) }))
}

/// Puts bytes and text in the place of their spans.
fn with_bytes(schema: &Value, of: &Value, value: Value, data: &[u8]) -> Value {
    let span = || &data[value[0].as_u64().unwrap() as usize..][..value[1].as_u64().unwrap() as usize];
    let within = |of: &Value, item: &Value| with_bytes(schema, of, item.clone(), data);
    match (of["$ref"].as_str(), &value) {
        (Some("#/$defs/Bytes"), _) => hex(span()),
        (Some("#/$defs/Text"), _) => String::from_utf8_lossy(span()).into(),
        (_, Value::Array(items)) => items.iter().map(|item| within(&of["items"], item)).collect(),
        (_, Value::Object(fields)) => fields
            .iter()
            .map(|(name, field)| (name, within(&resolve(schema, of)["properties"][name], field)))
            .collect(),
        _ => value,
    }
}

fn resolve<'a>(schema: &'a Value, of: &'a Value) -> &'a Value {
    of["$ref"].as_str().and_then(|pointer| schema.pointer(&pointer[1..])).unwrap_or(of)
}

fn value(event: &Event) -> Value {
    serde_json::from_str(&event.json).unwrap()
}

fn hex(bytes: &[u8]) -> Value {
    json!({ "$hex": bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>() })
}

fn bytes(value: &Value) -> Vec<u8> {
    let digits = value["$hex"].as_str().unwrap();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}
