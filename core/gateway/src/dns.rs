//! DNS, answered here. Each name gets an address of its own, so a connection's address tells its
//! name. No query leaves the host, and a denied name gets an address too, to be told why.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use cloche_policy::{Denial, Host, Name, Reason};
use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};

const FIRST_ADDRESS: u32 = Ipv4Addr::new(198, 19, 0, 1).to_bits();
/// Addresses are never reused, as a client may remember one.
const NAME_LIMIT: usize = 65_000;
const TIME_TO_LIVE: u32 = 3600;

#[derive(Default)]
pub struct Names {
    names: Vec<Name>,
    addresses: HashMap<Name, Ipv4Addr>,
}

impl Names {
    /// Gives each name the address that it had in the table that it [came from](Self::all).
    pub fn of(mut names: Vec<Name>) -> Self {
        names.truncate(NAME_LIMIT);
        let addresses = names.iter().cloned().zip((FIRST_ADDRESS..).map(Ipv4Addr::from_bits)).collect();
        Self { names, addresses }
    }

    pub fn all(&self) -> Vec<Name> {
        self.names.clone()
    }

    /// The host that the guest means by `address`.
    pub fn host_at(&self, address: Ipv4Addr) -> Host {
        let name =
            address.to_bits().checked_sub(FIRST_ADDRESS).and_then(|index| self.names.get(index as usize));
        name.cloned().map_or(Host::Address(address.into()), Host::Name)
    }

    /// The reply to a query, if it is one, and the denial to log, if any.
    pub fn answer(&mut self, query: &[u8]) -> Option<(Vec<u8>, Option<Denial>)> {
        // Only the one question is parsed, whatever else the counts claim.
        let mut query =
            query.get(..query.len().min(512)).filter(|query| query.get(4..6) == Some(&[0, 1]))?.to_vec();
        query.get_mut(6..12)?.fill(0);
        let query = Message::from_vec(&query)
            .ok()
            .filter(|query| query.metadata.message_type == MessageType::Query)?;
        let question = query.queries.first()?;
        let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.add_query(question.clone());

        let mut denial = None;
        if query.metadata.op_code != OpCode::Query {
            reply.metadata.response_code = ResponseCode::NotImp;
        } else if question.query_type == RecordType::A && question.query_class == DNSClass::IN {
            match self.address_of(&question.name) {
                Ok(address) => {
                    reply.add_answer(Record::from_rdata(
                        question.name.clone(),
                        TIME_TO_LIVE,
                        RData::A(address.into()),
                    ));
                }
                Err((code, why)) => (reply.metadata.response_code, denial) = (code, Some(*why)),
            }
        }
        Some((reply.to_vec().ok()?, denial))
    }

    fn address_of(
        &mut self,
        asked: &hickory_proto::rr::Name,
    ) -> Result<Ipv4Addr, (ResponseCode, Box<Denial>)> {
        let name = Name::from_labels(asked.iter()).map_err(|error| {
            let raw = asked.iter().collect::<Vec<_>>().join(&b'.');
            (ResponseCode::NXDomain, Denial::invalid_host(&raw, 0).because(error).into())
        })?;
        if let Some(address) = self.addresses.get(&name) {
            return Ok(*address);
        }
        if self.names.len() == NAME_LIMIT {
            let denial = Denial::new(Reason::LimitReached, &Host::Name(name), 0);
            return Err((ResponseCode::Refused, denial.because(format_args!("{NAME_LIMIT} names")).into()));
        }
        let address = Ipv4Addr::from_bits(FIRST_ADDRESS + self.names.len() as u32);
        self.addresses.insert(name.clone(), address);
        self.names.push(name);
        Ok(address)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn query(labels: &[&str], kind: u8) -> Vec<u8> {
        let mut query = vec![0xab, 0xcd, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in labels {
            query.push(label.len() as u8);
            query.extend(label.bytes());
        }
        [query, vec![0, 0, kind, 0, 1]].concat()
    }

    fn ask(names: &mut Names, labels: &[&str], kind: u8) -> (ResponseCode, Option<Ipv4Addr>, Option<Reason>) {
        let (reply, denial) = names.answer(&query(labels, kind)).unwrap();
        let message = Message::from_vec(&reply).unwrap();
        let address = message.answers.first().map(|_| Ipv4Addr::from(*reply.last_chunk::<4>().unwrap()));
        (message.metadata.response_code, address, denial.map(|denial| denial.reason))
    }

    #[test]
    fn an_address_tells_its_name() {
        let mut names = Names::default();
        let first = ask(&mut names, &["a", "test"], 1).1.unwrap();
        let second = ask(&mut names, &["b", "test"], 1).1.unwrap();
        assert_eq!(ask(&mut names, &["A", "TEST"], 1).1, Some(first));
        assert_eq!(names.host_at(second).to_string(), "b.test");
        assert_eq!(names.host_at(Ipv4Addr::new(198, 19, 0, 3)).to_string(), "198.19.0.3");
    }

    #[test]
    fn other_types_get_an_empty_answer() {
        for kind in [28, 16, 33, 255] {
            assert_eq!(ask(&mut Names::default(), &["a", "test"], kind), (ResponseCode::NoError, None, None));
        }
    }

    #[test]
    fn an_invalid_name_does_not_exist() {
        for labels in [&["a.b", "test"][..], &["a\0", "test"], &["2130706433"], &[]] {
            assert_eq!(
                ask(&mut Names::default(), labels, 1),
                (ResponseCode::NXDomain, None, Some(Reason::InvalidHost))
            );
        }
    }

    #[test]
    fn a_full_table_refuses_new_names_and_keeps_old_ones() {
        let mut names = Names::default();
        assert!((0..NAME_LIMIT).all(|n| ask(&mut names, &[&format!("n{n}")], 1).1.is_some()));
        assert_eq!(ask(&mut names, &["new"], 1), (ResponseCode::Refused, None, Some(Reason::LimitReached)));
        assert!(ask(&mut names, &["n7"], 1).1.is_some());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_query_gets_a_small_reply_or_none(edits in prop::collection::vec((0..24usize, any::<u8>()), 1..4)) {
            let mut query = query(&["a", "test"], 1);
            edits.into_iter().for_each(|(at, byte)| query[at] = byte);
            prop_assert!(Names::default().answer(&query).is_none_or(|(reply, _)| reply.len() <= 512));
        }
    }
}
