//! Every operation. A line here, and `make generate`, give each SDK its method.

mod approvals;
mod changes;
mod code;
mod commands;
mod detached;
mod files;
mod options;
mod policies;
mod pool;
mod sandbox;
mod stores;

use cloche::Result;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use crate::call::{Call, Progress};
use crate::wire::decode;
use crate::{Event, invalid};

/// `plain` and `progress` operations become generated methods. A `custom` one has an owner or a stream,
/// which each SDK wraps in its own idiom.
macro_rules! operations {
    ($($(#[doc = $doc:literal])+ $shape:ident $name:literal => $handler:path,)*) => {
        pub async fn run(name: String, json: String, mut call: Call) -> Result<Event> {
            match &*name {
                $($name => {
                    let result = Box::pin($handler(&mut call, decode(&json)?)).await?;
                    Ok(call.into_done(&result))
                })*
                "self_test.panic" => std::panic::resume_unwind(Box::new("a panic that was asked for")),
                _ => Err(invalid(format!("there is no operation {name:?}"), "use an SDK of this release")),
            }
        }

        fn describe_all(types: &mut SchemaGenerator) -> Vec<Value> {
            vec![$(describe(types, $name, stringify!($shape), &[$($doc),+], $handler)),*]
        }
    };
}

operations! {
    /// Checks the options, boots the guest, and returns once it can run commands.
    custom "create" => sandbox::create,
    /// Connects to a detached sandbox that is running. Closing it then only disconnects.
    custom "connect" => detached::connect,
    /// Runs a command to its end, and collects its output. A status other than zero is no error.
    /// Cancelling the call kills the command.
    plain "sandbox.exec" => commands::exec,
    /// Starts a command, whose output is then read as it comes.
    custom "sandbox.spawn" => commands::spawn,
    /// Joins a background process of a detached sandbox. Its recent output comes first.
    custom "sandbox.attach" => commands::attach,
    /// A detached sandbox's background processes since its start, the oldest first.
    plain "sandbox.processes" => detached::processes,
    /// What one of them wrote lately, without waiting for more.
    plain "sandbox.recent_output" => detached::recent_output,
    /// Stops a VM's processors, and with them its commands' time limits. It keeps its memory.
    plain "sandbox.pause" => detached::pause,
    /// Lets a paused sandbox go on, with its clock set right.
    plain "sandbox.resume" => detached::resume,
    /// Makes a port of the guest's reachable on this machine, and gives it with the port that was chosen.
    plain "sandbox.publish" => sandbox::publish,
    /// Withdraws what is published on a port of this machine's, and ends its connections.
    plain "sandbox.unpublish" => sandbox::unpublish,
    /// Runs Python or JavaScript in an interpreter that keeps its state between calls. What the code raises
    /// is in the result, and is no error. Cancelling the call interrupts the code.
    plain "sandbox.run_code" => code::run,
    /// Ends an interpreter, so that the next call to it starts afresh.
    plain "sandbox.end_context" => code::end_context,
    /// What `cloche run` runs: the image's entry point, then these arguments or else the image's own command.
    plain "sandbox.image_command" => sandbox::image_command,
    /// Allows what a rule matches, from the next request on.
    plain "sandbox.allow" => sandbox::allow,
    /// Denies what a rule matches, and closes the connections that carry it.
    plain "sandbox.deny" => sandbox::deny,
    /// Takes back an allow or a deny rule. It fails if the sandbox has no such rule.
    plain "sandbox.revoke" => sandbox::revoke,
    /// Adds a secret, whose placeholder is in the next command's environment.
    plain "sandbox.add_secret" => sandbox::add_secret,
    /// Gives a secret another value, from the next request on. Its placeholder stays the same.
    plain "sandbox.rotate_secret" => sandbox::rotate_secret,
    /// Removes a secret, and any rule that it brought.
    plain "sandbox.remove_secret" => sandbox::remove_secret,
    /// Each line of the decision log from now on, until the sandbox ends.
    custom "sandbox.decisions" => sandbox::decisions,
    /// Waits for the next request that waits for an answer. It gives each once, and nothing once the sandbox has ended.
    plain "sandbox.next_approval" => approvals::next,
    /// Settles one of its requests, and gives it.
    plain "sandbox.answer" => approvals::answer_own,
    /// What the gateway has denied: the first 256 distinct denials of each reason.
    plain "sandbox.denials" => sandbox::denials,
    /// What was allowed and failed for a reason that you can mend, such as a secret that got a 401.
    plain "sandbox.warnings" => sandbox::warnings,
    /// Keeps the changes to a workspace under review, ends the sandbox, and waits until its processes are
    /// gone. Closing it again does nothing more. Cancelling the call only stops the wait.
    plain "sandbox.close" => sandbox::close,
    /// Once it is closed: what the guest changed in a workspace under review, if anything.
    plain "sandbox.change_set" => changes::of_sandbox,
    /// Once it is closed: those changes, as a unified diff that is safe to print.
    plain "sandbox.diff" => changes::diff_of_sandbox,
    /// Once it is closed: writes those changes to your folder.
    plain "sandbox.apply" => changes::apply_of_sandbox,
    /// Once it is closed: the protected paths in its writable folders that are new or changed.
    plain "sandbox.protected_changes" => changes::protected,

    /// Waits for the command's end. It reads no output, and more than 1 MiB that is unread holds the command up.
    plain "process.wait" => commands::wait,
    /// Collects the output that has not been read, to the command's end.
    plain "process.output" => commands::output,
    /// Signals the command's process group, as Ctrl-C in a terminal does.
    plain "process.signal" => commands::signal,
    /// Kills the command and all that it started.
    plain "process.kill" => commands::kill,
    /// Resizes the command's terminal.
    plain "process.resize" => commands::resize,
    /// Stops reading one output, so that the command's next write to it meets a broken pipe.
    plain "process.close_output" => commands::close_output,
    /// Whether the process still runs. Its output may outlast it.
    plain "process.is_running" => commands::is_running,

    /// A file's contents.
    plain "files.read" => files::read,
    /// A file's contents as UTF-8, with what is not valid replaced.
    plain "files.read_text" => files::read_text,
    /// Creates or overwrites a file, and any folders above it.
    plain "files.write" => files::write,
    /// Streams a file's contents.
    custom "files.reader" => files::reader,
    /// Creates or overwrites a file, from a stream.
    custom "files.writer" => files::writer,
    /// A folder's entries, by name.
    plain "files.list" => files::list,
    /// Facts about one path. A link is not followed.
    plain "files.stat" => files::stat,
    /// Makes a folder, and any above it.
    plain "files.create_folder" => files::create_folder,
    /// Removes a file, a link or an empty folder.
    plain "files.remove" => files::remove,
    /// Removes a path, and all below it.
    plain "files.remove_all" => files::remove_all,
    /// Copies a file or a tree to exactly this path in the guest, keeping modes, times and links.
    plain "files.copy_in" => files::copy_in,
    /// The same, out of the guest. Do not copy over a folder whose files your machine runs.
    plain "files.copy_out" => files::copy_out,

    /// The requests that wait for an answer, in all your sandboxes.
    plain "approvals.list" => approvals::list,
    /// Settles one of them, and gives it.
    plain "approvals.answer" => approvals::answer,

    /// The detached sandboxes, by name.
    plain "sandboxes.list" => detached::list,
    /// One of them.
    plain "sandboxes.inspect" => detached::inspect,
    /// What it takes of this machine.
    plain "sandboxes.stats" => detached::stats,
    /// The path of its decision log.
    plain "sandboxes.log_file" => detached::log_file,
    /// Boots it on its disk, unless it is running. Its secrets are read again, as this process finds them.
    plain "sandboxes.start" => detached::start,
    /// Gives its processes SIGTERM and five seconds, takes its workspace's changes, and ends it. Its disk stays.
    plain "sandboxes.stop" => detached::stop,
    /// Ends it, and removes it with its disk. Its workspace's changes are kept.
    plain "sandboxes.remove" => detached::remove,
    /// What it has changed in its workspace under review, if anything. A running sandbox goes on running.
    plain "sandboxes.changes" => detached::changes,
    /// Makes a running, detached copy of it under each new name, all from one moment.
    plain "sandboxes.fork" => detached::fork,

    /// Saves a detached sandbox's disk and, if it is a running VM, its memory.
    plain "snapshots.create" => detached::take_snapshot,
    /// The snapshots, by name.
    plain "snapshots.list" => detached::list_snapshots,
    /// Removes one, unless a sandbox that is not detached runs from it.
    plain "snapshots.remove" => detached::remove_snapshot,
    /// Writes one, with its image, to a file. That holds no key, rule, secret or mount.
    plain "snapshots.export" => detached::export_snapshot,
    /// Stores the snapshot in such a file.
    plain "snapshots.import" => detached::import_snapshot,

    /// Starts sandboxes with these options, and returns once that many are warm.
    custom "pool.create" => pool::create,
    /// A sandbox that nobody has used. It waits while none is warm; at the limit, until one is closed.
    custom "pool.take" => pool::take,
    /// How many could be taken at once.
    plain "pool.warm" => pool::warm,
    /// Ends the warm sandboxes. Those that were taken are their takers' to close.
    plain "pool.close" => pool::close,

    /// The change sets, the newest first.
    plain "changes.list" => changes::list,
    /// One change set.
    plain "changes.get" => changes::get,
    /// The newest change set of the workspace that this folder is, or is in.
    plain "changes.newest_for" => changes::newest_for,
    /// Each changed path, parents first.
    plain "changes.paths" => changes::paths,
    /// A unified diff that is safe to print.
    plain "changes.diff" => changes::diff,
    /// Writes the changes to your folder.
    plain "changes.apply" => changes::apply,
    /// Puts back what an apply changed.
    plain "changes.undo" => changes::undo,
    /// Discards a change set.
    plain "changes.remove" => changes::remove,
    /// Removes those that have been applied, and the kept copies of workspaces. Gives the bytes freed.
    plain "changes.prune" => changes::prune,

    /// Asks the registry what a reference means now, and stores that. Gives the image's id.
    progress "images.pull" => stores::pull_image,
    /// Stores an OCI layout (`oci:DIR[:TAG]`), an archive or a folder. Gives the image's id.
    progress "images.import" => stores::import_image,
    /// The stored images.
    plain "images.list" => stores::list_images,
    /// Removes a name or an id, and its image once no other name or sandbox has that.
    plain "images.remove" => stores::remove_image,
    /// Removes the images that have no name, and the results of setup steps. Gives the bytes freed.
    plain "images.prune" => stores::prune_images,

    /// Makes an empty volume. One that is there is left as it is.
    plain "volumes.create" => stores::create_volume,
    /// The volumes, by name.
    plain "volumes.list" => stores::list_volumes,
    /// Removes a volume and all in it, unless a sandbox has it.
    plain "volumes.remove" => stores::remove_volume,

    /// Stores a value: in the keychain where there is one, else in a file. Says which.
    plain "secrets.set" => stores::set_secret,
    /// The stored secrets. No call gives a value back.
    plain "secrets.list" => stores::list_secrets,
    /// Removes a stored secret. Sandboxes that have its value keep it.
    plain "secrets.remove" => stores::remove_secret,

    /// Fails if a policy file is not valid, and gives warnings of what is probably not meant. It reads no secret.
    plain "policies.validate" => policies::validate,
    /// Decides on `HOST:PORT` or `METHOD URL`, as a sandbox with this policy file would.
    plain "policies.check" => policies::check,
    /// What the new policy file grants that the old one does not. With none, it is proved to grant nothing more.
    plain "policies.compare" => policies::compare,
    /// The narrowest readable policy that covers a decision log. Read it before you use it.
    plain "policies.suggest" => policies::suggest,
    /// The JSON Schema of a policy file.
    plain "policies.schema" => policies::schema,
    /// Makes a policy from srt's settings.
    plain "policies.import_srt" => policies::import_srt,
    /// The names of the presets.
    plain "policies.presets" => policies::presets,
    /// What a preset expands to on this machine.
    plain "policies.preset" => policies::preset,
}

/// Every operation, with its request and its result, as JSON Schemas.
pub fn schema() -> Value {
    let mut types = SchemaGenerator::default();
    let operations = describe_all(&mut types);
    let events = json!({
        "error": types.subschema_for::<cloche::ErrorCode>(),
        "progress": types.subschema_for::<Progress>(),
        "decision": types.subschema_for::<cloche::Decision>(),
    });
    json!({ "version": crate::VERSION, "operations": operations, "events": events, "$defs": types.definitions() })
}

fn describe<Request: JsonSchema, Reply: JsonSchema>(
    types: &mut SchemaGenerator,
    name: &str,
    shape: &str,
    doc: &[&str],
    _handler: impl AsyncFn(&mut Call, Request) -> Result<Reply>,
) -> Value {
    let (request, result) = (types.subschema_for::<Request>(), types.subschema_for::<Reply>());
    json!({ "name": name, "shape": shape, "description": doc.concat().trim(), "request": request, "result": result })
}

/// Converts the library's values to those of the wire.
fn all<T, U: From<T>>(items: impl IntoIterator<Item = T>) -> Vec<U> {
    items.into_iter().map(U::from).collect()
}

/// JSON has no bytes: what is not UTF-8 is replaced.
fn text(name: impl AsRef<std::ffi::OsStr>) -> String {
    name.as_ref().to_string_lossy().into_owned()
}
