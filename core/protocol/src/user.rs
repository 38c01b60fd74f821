//! Reads `USER[:GROUP]` against the guest's own files, with no name service.

#[derive(Debug, PartialEq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub name: Option<String>,
    pub home: String,
}

impl User {
    pub fn find(spec: &str, passwd: &str, group: &str) -> Option<Self> {
        let (user, group_spec) =
            spec.split_once(':').map_or((spec, None), |(user, group)| (user, Some(group)));
        let mut found = match entries(passwd, 7).find(|entry| entry[0] == user || entry[2] == user) {
            Some(entry) => Self {
                uid: id(entry[2])?,
                gid: id(entry[3])?,
                groups: entries(group, 4)
                    .filter(|group| group[3].split(',').any(|member| member == entry[0]))
                    .filter_map(|group| id(group[2]))
                    .collect(),
                name: Some(entry[0].into()),
                home: entry[5].into(),
            },
            // As in Docker: images that run as a bare number give their files to group 0.
            None => Self { uid: id(user)?, gid: 0, groups: Vec::new(), name: None, home: "/tmp".into() },
        };
        if let Some(spec) = group_spec {
            found.gid = id(entries(group, 4).find(|entry| entry[0] == spec).map_or(spec, |entry| entry[2]))?;
            found.groups.clear();
        }
        Some(found)
    }
}

fn entries(file: &str, fields: usize) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(move |entry| entry.len() >= fields)
}

/// The highest number means "unchanged" to the kernel, which would leave the command as root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::User;

    fn find(spec: &str) -> Option<(u32, u32, Vec<u32>, String)> {
        let passwd = "root:x:0:0::/root:/bin/sh\nbroken\napp:x:1000:100::/home/app:/bin/sh\n";
        User::find(spec, passwd, "tty:x:5:other,app\nstaff:x:50:\n").map(|u| (u.uid, u.gid, u.groups, u.home))
    }

    #[test]
    fn users_are_found_by_name_or_number() {
        assert_eq!(find("app"), Some((1000, 100, vec![5], "/home/app".into())));
        assert_eq!(find("1000"), find("app"));
        assert_eq!(find("app:staff"), Some((1000, 50, vec![], "/home/app".into())));
        assert_eq!(find("7"), Some((7, 0, vec![], "/tmp".into())));
        assert_eq!(find("7:8"), Some((7, 8, vec![], "/tmp".into())));
    }

    #[test]
    fn an_unknown_user_is_never_root() {
        for spec in ["", "nemo", "app:nemo", "app:", "-1", "4294967295", "broken"] {
            assert_eq!(find(spec), None, "{spec}");
        }
    }
}
