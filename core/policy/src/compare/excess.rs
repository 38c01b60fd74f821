//! What a comparison finds.

use std::fmt;
use std::net::IpAddr;

use crate::{Host, Request, Rule};

/// Something that the new policy allows and the old one does not.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Excess {
    /// The new policy's rule that allows it.
    pub rule: Rule,
    pub example: Example,
    pub proviso: Proviso,
}

/// It is displayed as `cloche policy check` takes it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Example {
    pub host: Host,
    pub port: u16,
    /// `None` for a connection that is not read.
    pub request: Option<Request>,
}

/// In what way the example is more. The plainest comes first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
pub enum Proviso {
    /// The new rules allow it, and the old ones deny it.
    None,
    /// The new policy's `resolve` sends it to this address.
    DialledAt(IpAddr),
    /// The old policy's `resolve` held it to some addresses.
    LookedUp,
    /// Only if a look-up gives this address.
    IfLeadsTo(IpAddr),
    /// The old policy inspected it.
    Unread,
    /// The old policy charged it to a limit, and the new one does not.
    Unlimited,
    /// The new policy charges it to a limit that is looser in some part.
    WiderLimit,
    /// No request passes, but the name is looked up and dialled, which is enough to carry data out.
    OnlyDialled,
    /// It was neither proved nor disproved, for this reason. The example is only the host and port.
    Undecided(&'static str),
}

impl Excess {
    pub fn is_certain(&self) -> bool {
        !matches!(self.proviso, Proviso::Undecided(_))
    }
}

impl fmt::Display for Excess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rule, example, proviso } = self;
        match proviso {
            Proviso::None => write!(f, "`{rule}` allows {example}"),
            Proviso::DialledAt(address) => write!(f, "`{rule}` allows {example} at the address {address}"),
            Proviso::LookedUp => write!(f, "`{rule}` allows {example} wherever a look-up leads"),
            Proviso::IfLeadsTo(address) => {
                write!(f, "`{rule}` allows {example} even if it leads to {address}")
            }
            Proviso::Unread => write!(f, "`{rule}` allows {example} without `inspect`"),
            Proviso::Unlimited => write!(f, "`{rule}` allows {example} without a limit"),
            Proviso::WiderLimit => write!(f, "`{rule}` allows {example} under a wider limit"),
            Proviso::OnlyDialled => write!(f, "`{rule}` has {example} dialled, though no request may follow"),
            Proviso::Undecided(why) => write!(f, "cannot decide whether `{rule}` allows more: {why}"),
        }
    }
}

impl fmt::Display for Example {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, request } = self;
        let Some(request) = request else { return write!(f, "{host}:{port}") };
        let (method, path) = (request.listed_as(), request.path());
        match port {
            80 => write!(f, "{method} http://{host}{path}"),
            443 => write!(f, "{method} https://{host}{path}"),
            _ => write!(f, "{method} https://{host}:{port}{path}"),
        }?;
        request.actions().iter().try_for_each(|action| write!(f, " {action}"))
    }
}
