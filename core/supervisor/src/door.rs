//! The socket on which any of the user's programs sees the requests that wait, and answers them.

use std::path::Path;
use std::sync::Arc;

use cloche_gateway::Gateway;
use cloche_platform::Stream;
use cloche_platform::door::Door;
use cloche_protocol::approvals::{FOLDER, FromDoor, Reply};
use cloche_protocol::frame::GUEST_LIMIT;
use cloche_protocol::transport::{self, Reader};
use cloche_protocol::{Error, Hello, VERSION};
use tokio::task::JoinSet;

/// The door is gone once the tasks are dropped.
pub fn open(data_folder: Option<&Path>, id: &str, gateway: &Arc<Gateway>) -> Result<JoinSet<()>, Error> {
    let mut tasks = JoinSet::new();
    if gateway.waiting().is_some() {
        let folder = data_folder.ok_or(std::io::ErrorKind::NotFound.into()).map(|folder| folder.join(FOLDER));
        let door = folder
            .and_then(|folder| Door::open(&folder, id))
            .map_err(|error| Error::io("listen for approvals in CLOCHE_HOME", error))?;
        tasks.spawn(serve(door, gateway.clone()));
    }
    Ok(tasks)
}

async fn serve(door: Door, gateway: Arc<Gateway>) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            client = door.accept() => drop(clients.spawn(attend(client, gateway.clone()))),
            Some(_) = clients.join_next() => {}
        }
    }
}

/// A client that does not read holds up only itself, and then sees the newest list.
async fn attend(client: Stream, gateway: Arc<Gateway>) -> Option<()> {
    let ((requests, mut replies), mut waiting) = (client.into_split(), gateway.waiting()?);
    let mut requests = Reader::new(requests, GUEST_LIMIT);
    transport::send(&mut replies, &Hello { protocol: VERSION }).await.ok()?;
    waiting.mark_changed();
    loop {
        let message = tokio::select! {
            request = requests.receive::<(String, Reply)>() => {
                let (id, reply) = request.ok()??;
                FromDoor::Answered(gateway.answer(&id, reply))
            }
            changed = waiting.changed() => {
                changed.ok()?;
                FromDoor::Waiting(waiting.borrow_and_update().iter().map(|question| question.approval.clone()).collect())
            }
        };
        transport::send(&mut replies, &message).await.ok()?;
    }
}
