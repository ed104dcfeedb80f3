//! Counting continues after the group's offsets have expired, and after a restore.

use std::process::Command;

use super::*;

impl App<'_> {
    fn topics(&self) -> [String; 4] {
        let [lists, changelog] = ["repartition", "changelog"].map(|suffix| format!("{}-{suffix}", self.id));
        [self.input.clone(), self.output.clone(), lists, changelog]
    }

    /// The same as when its offsets expire.
    fn delete_group(&self) {
        let deletion =
            ["tool", "consumer-groups", "--bootstrap-server", &self.kafka.bootstrap, "--delete", "--group", &self.id];
        let said = output_of(Command::new(project_path("tools/kafka")).args(deletion));
        assert!(self.kafka.committed(&self.id, &self.input).is_empty(), "{}", said.escape_ascii());
    }

    fn backup(&self, cassette: &Cassette) -> String {
        format!("record --include {} --cassette {cassette} --until now", self.topics().join("|"))
    }

    /// Loses everything, and gets it back from the cassette.
    fn restore(&self, cassette: &Cassette, flags: &str) {
        self.wait_for_shares(&[]);
        self.delete_group();
        for topic in self.topics() {
            self.kafka.judge(format!("delete {topic}"));
            wait_until("the topic to go", || !self.kafka.has_topic(&topic));
        }
        self.kafka.ktape(format!("restore {cassette} {flags}")).succeeds();
    }
}

#[test]
fn it_continues_after_its_offsets_have_expired() {
    let mut app = App::new(kafka(), 2, 2);
    app.count("--until now").succeeds();
    kafka().judge(format!("grow {} 3", app.input));
    app.say(100);
    app.count("--until now").succeeds();
    app.delete_group();
    app.say(100);
    app.count("--until now").succeeds().said(&["expired"]);
    app.assert_exact();
    assert_eq!(kafka().committed(&app.id, &app.input).values().sum::<i64>(), 200);
}

#[test]
fn topics_that_were_restored_without_their_group_are_refused() {
    let (mut app, cassette) = (App::new(kafka(), 1, 1), Cassette::blank());
    app.say(10);
    app.count("--until now").succeeds();
    kafka().ktape(app.backup(&cassette)).succeeds();
    app.restore(&cassette, "");
    app.count("--until now").fails(1, &["restored without the group"]);
    app.assert_exact();
}
