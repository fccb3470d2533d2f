//! Where a profile's server is, from AWS's two files. Its credentials are left to the AWS CLI.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::variables::Variables;

/// A nested setting is named like `s3.addressing_style`.
type Section = BTreeMap<String, String>;

pub(super) struct Profile {
    /// Whether a variable names it.
    pub(super) is_chosen: bool,
    settings: Section,
    services: Section,
}

impl Profile {
    pub(super) fn find(variables: &Variables) -> Result<Self, String> {
        let chosen = (variables.get("AWS_PROFILE")).or(variables.get("AWS_DEFAULT_PROFILE"));
        let name = chosen.unwrap_or("default");
        let read = |variable, default| {
            let path = match variables.get(variable) {
                Some(path) => (path.strip_prefix("~/"))
                    .map_or(Some(PathBuf::from(path)), |path| variables.in_home(path)),
                None => variables.in_home(default),
            };
            let text = path.and_then(|path| std::fs::read_to_string(path).ok());
            sections(&text.unwrap_or_default())
        };
        let mut config = read("AWS_CONFIG_FILE", ".aws/config");
        let found = [
            config.remove("default").filter(|_| name == "default"),
            config.remove(&format!("profile {name}")),
            read("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials").remove(name),
        ];
        if found.iter().all(Option::is_none) {
            return Err(format!(
                "AWS's files have no profile {name:?}; check AWS_PROFILE against `aws configure \
                 list-profiles`"
            ));
        }
        let settings: Section = found.into_iter().flatten().flatten().collect();
        let services = settings.get("services");
        let services = services.and_then(|name| config.remove(&format!("services {name}")));
        Ok(Self {
            is_chosen: chosen.is_some(),
            services: services.unwrap_or_default(),
            settings,
        })
    }

    pub(super) fn get(&self, name: &str) -> Option<String> {
        self.settings.get(name).cloned()
    }

    pub(super) fn names_credentials(&self) -> bool {
        let sources = [
            "aws_access_key_id",
            "credential_",
            "login_",
            "role_arn",
            "sso_",
            "web_identity_",
        ];
        (self.settings.keys()).any(|name| sources.iter().any(|source| name.starts_with(source)))
    }

    pub(super) fn endpoint(&self) -> Option<String> {
        let of_s3 = self.services.get("s3.endpoint_url").cloned();
        of_s3.or(self.get("endpoint_url"))
    }
}

fn sections(text: &str) -> BTreeMap<String, Section> {
    let (mut all, mut title, mut parent) = (BTreeMap::<_, Section>::new(), String::new(), None);
    for line in text.lines() {
        let (trimmed, indent) = (line.trim(), line.len() - line.trim_start().len());
        if let Some((name, _)) = trimmed.strip_prefix('[').and_then(|t| t.split_once(']')) {
            let name = name.replace(['"', '\''], "");
            (title, parent) = (Vec::from_iter(name.split_whitespace()).join(" "), None);
            all.entry(title.clone()).or_default();
        } else if let Some((name, value)) = trimmed.split_once('=')
            && !trimmed.starts_with(['#', ';'])
        {
            let (name, value) = (name.trim().to_lowercase(), value.trim());
            parent.take_if(|(_, outer): &mut (String, usize)| indent <= *outer);
            let name = match &parent {
                Some((parent, _)) => format!("{parent}.{name}"),
                None => name,
            };
            match value {
                "" => parent = Some((name, indent)),
                _ => {
                    _ = all
                        .entry(title.clone())
                        .or_default()
                        .insert(name, value.into())
                }
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_of_a_profile_is_read_as_the_aws_cli_reads_it() {
        let home = tempfile::tempdir().unwrap();
        let config = "[default]\nendpoint_url = http://all\n\n[profile  work] # mine\n\
            # region = no\ns3 =\n  addressing_style = virtual\nregion=eu-west-1\nservices = own\n\
            endpoint_url = http://other\n[services own]\nsts =\n  endpoint_url = http://sts\n\
            s3 =\n  endpoint_url = http://s3\n";
        std::fs::write(home.path().join("config"), config).unwrap();
        let find = |name| {
            let home = home.path().display();
            let variables = format!("HOME={home},AWS_CONFIG_FILE=~/config,AWS_PROFILE={name}");
            Profile::find(&Variables::of(&variables))
        };
        let work = find("work").unwrap();
        assert_eq!(work.endpoint().unwrap(), "http://s3");
        assert_eq!(work.get("region").unwrap(), "eu-west-1");
        assert_eq!(work.get("s3.addressing_style").unwrap(), "virtual");
        assert_eq!(find("").unwrap().endpoint().unwrap(), "http://all");
        assert!(find("wrok").err().unwrap().contains("no profile \"wrok\""));
    }
}
