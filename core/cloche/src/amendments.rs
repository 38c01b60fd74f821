//! Changes to a running sandbox's rules, secrets and ports. A detached one also stores them.

use cloche_platform::random;
use cloche_protocol::detached::{Answer, Question};
use cloche_protocol::gateway::Change;
use cloche_protocol::secret::Value;

use crate::connection::supervisor_lost;
use crate::detached::{Recipe, Verb};
use crate::secret::KeptSecret;
use crate::{Error, PublishedPort, Result, Sandbox, Secret, blocking, network};

impl Sandbox {
    /// Allows what a rule matches, from the next request on.
    pub async fn allow(&self, rule: impl AsRef<str>) -> Result<()> {
        self.change_rule(Verb::Allow, rule.as_ref()).await
    }

    /// Denies what a rule matches, and closes the connections that carry it.
    pub async fn deny(&self, rule: impl AsRef<str>) -> Result<()> {
        self.change_rule(Verb::Deny, rule.as_ref()).await
    }

    /// Takes back an allow or a deny rule, and closes the connections that are then denied. It fails
    /// if the sandbox has no such rule.
    pub async fn revoke(&self, rule: impl AsRef<str>) -> Result<()> {
        self.change_rule(Verb::Revoke, rule.as_ref()).await
    }

    /// Adds a secret, whose placeholder is in the next command's environment.
    pub async fn add_secret(&self, secret: Secret) -> Result<()> {
        let (kept, reach, seed) = (
            self.place().map(|_| KeptSecret::of(&secret)).transpose()?,
            self.reach().clone(),
            random::bytes()?,
        );
        self.secret_files().extend(secret.file().cloned());
        let mut spec = blocking(move || secret.hold_to_ceiling()?.spec(&reach)).await??;
        spec.seed = kept.is_some().then_some(seed);
        let note = move |recipe: &mut Recipe| {
            let Some(kept) = kept else { return };
            // Its placeholder has taken the place of that, and a start would refuse both.
            recipe.forget_variable(&kept.name);
            recipe.seeds.insert(kept.name.clone(), seed);
            recipe.rule_changes.note(Verb::AddSecret, kept.name.clone());
            recipe.secrets.push(kept);
        };
        self.change(Change::AddSecret(spec.into()), note).await
    }

    /// Gives a secret another value, from the next request on. Its placeholder stays the same.
    pub async fn rotate_secret(&self, name: &str, value: impl AsRef<str>) -> Result<()> {
        self.connection()
            .change(Change::RotateSecret(name.into(), Value::new(name, value.as_ref().as_bytes())?))
            .await
    }

    /// Removes a secret, and any rule that it brought. Requests that carry it are ended, and later ones denied.
    pub async fn remove_secret(&self, name: &str) -> Result<()> {
        let (change, name) = (Change::RemoveSecret(name.into()), name.to_owned());
        let note = move |recipe: &mut Recipe| {
            recipe.secrets.retain(|kept| kept.name != name);
            recipe.seeds.remove(&name);
            recipe.rule_changes.forget_secret(&name);
        };
        self.change(change, note).await
    }

    /// Makes a port of the guest's reachable on this machine, as [`publish`](crate::SandboxBuilder::publish) does
    /// at the start. Gives it with the port that was chosen, if 0 was asked for.
    pub async fn publish(&self, ports: impl AsRef<str>) -> Result<PublishedPort> {
        let asked = ports.as_ref().to_owned();
        let (port, connection) = (network::parse_port(&asked)?, self.connection().clone());
        let port = blocking(move || crate::policy_file::hold_port_to_ceiling(port)).await??;
        let publish = async move {
            match connection.ask(Question::Publish(port)).await? {
                Answer::Ports(mut all) => all.pop().ok_or_else(supervisor_lost),
                _ => Err(supervisor_lost()),
            }
        };
        self.make_and_note(publish, |recipe, _| recipe.ports.push(asked)).await
    }

    /// Withdraws what is published on this port of this machine's, and ends its connections.
    pub async fn unpublish(&self, host_port: u16) -> Result<()> {
        let connection = self.connection().clone();
        let note = move |recipe: &mut Recipe, left: &Answer| {
            let Answer::Ports(left) = left else { return };
            // One that asked for any free port is known only by its address and the guest's port.
            let fixed: Vec<_> = recipe.ports.iter().flat_map(|text| network::parse_port(text)).collect();
            let mut chosen: Vec<_> = left.iter().filter(|open| !fixed.contains(open)).collect();
            recipe.ports.retain(|text| {
                network::parse_port(text).is_ok_and(|port| match port.host.port() {
                    0 => {
                        let is_its = |open: &mut &PublishedPort| {
                            (open.host.ip(), open.guest) == (port.host.ip(), port.guest)
                        };
                        chosen.extract_if(.., is_its).next().is_some()
                    }
                    own => own != host_port,
                })
            });
        };
        self.make_and_note(async move { connection.ask(Question::Unpublish(host_port)).await }, note)
            .await
            .map(drop)
    }

    async fn change_rule(&self, verb: Verb, rule: &str) -> Result<()> {
        let (Some(change), rule) = (verb.change(rule)?, rule.to_owned()) else { return Ok(()) };
        self.change(change, move |recipe| recipe.rule_changes.note(verb, rule)).await
    }

    async fn change(&self, change: Change, note: impl FnOnce(&mut Recipe) + Send + 'static) -> Result<()> {
        let connection = self.connection().clone();
        self.make_and_note(async move { connection.change(change).await }, |recipe, ()| note(recipe)).await
    }

    /// A detached sandbox also stores the change. That is a task of its own: were the call cancelled half
    /// way, a deny would hold now, and be gone at the next start. It needs no turn, which a guest can draw out.
    async fn make_and_note<T: Send + 'static>(
        &self,
        make: impl Future<Output = Result<T>> + Send + 'static,
        note: impl FnOnce(&mut Recipe, &T) + Send + 'static,
    ) -> Result<T> {
        let Some(place) = self.place().cloned() else { return make.await };
        let both = async move {
            let mut amendment = blocking(move || place.amend()).await??;
            let made = make.await?;
            note(&mut amendment.record.settings, &made);
            blocking(move || amendment.save()).await?.map(|()| made).map_err(|error| {
                Error::new(
                    error.code(),
                    format!("the change holds only until the sandbox stops: {error}"),
                    error.hint(),
                )
            })
        };
        tokio::spawn(both).await.map_err(|error| Error::io("finish a task", error))?
    }
}
