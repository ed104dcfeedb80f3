//! Counting continues after the group's offsets have expired, and after a restore.

use std::process::Command;

use kafka_protocol::messages::{FetchRequest, OffsetFetchRequest};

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

    fn words_in_input(&self) -> BTreeMap<String, i64> {
        let mut words = BTreeMap::new();
        for sentence in self.kafka.dump(&self.input) {
            sentence.text().split(' ').for_each(|word| *words.entry(word.to_owned()).or_default() += 1);
        }
        words
    }

    /// The last count of each word, which must be the same in the output and in the changelog.
    #[track_caller]
    fn totals(&self) -> BTreeMap<String, i64> {
        let top = self.action("top -n 1000 --json").succeeds().json();
        let pair =
            |item: &serde_json::Value| (item["word"].as_str().unwrap().to_owned(), item["count"].as_i64().unwrap());
        let totals = BTreeMap::from_iter(top["top"].as_array().unwrap().iter().map(pair));
        assert_eq!(BTreeMap::from_iter(self.counts()), totals);
        totals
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

/// Restores a backup whose group had split 100 sentences and counted 50, and whose topics have all of 150 counted.
fn restored_ahead_of_its_group(is_purged: bool) -> App<'static> {
    let (mut app, cassette) = (App::new(kafka(), 2, 2), Cassette::blank());
    app.say(50);
    app.count("--until now").succeeds();
    let (count_proxy, counting) = (kafka().proxy(), Gate::default());
    let held = counting.clone();
    // Only the second stage reads from offset 0, to restore its counts.
    count_proxy.rule(move |request| {
        let topics = (request.key == ApiKey::Fetch).then(|| request.decode::<FetchRequest>().topics)?;
        let is_restore = topics.iter().flat_map(|topic| &topic.partitions).any(|asked| asked.fetch_offset == 0);
        is_restore.then(|| Fault::Hold(held.clone()))
    });
    let mut counter = Some(count_proxy.ktape(app.line("")).spawn());
    app.say(50);
    wait_until("the split", || kafka().committed(&app.id, &app.input).values().sum::<i64>() == 100);

    // Every backup through this proxy gets the group's offsets as the first one saw them.
    let (proxy, input, mut first) = (kafka().proxy(), app.input.clone(), None);
    proxy.edit::<OffsetFetchRequest>(move |answer| {
        if answer.topics.iter().any(|topic| topic.name.as_str() == input) {
            *answer = first.get_or_insert_with(|| answer.clone()).clone();
        }
    });
    proxy.ktape(app.backup(&Cassette::blank())).succeeds();
    counting.open();
    app.say(50);
    app.assert_exact();
    // It purges its repartition topic as it stops.
    counter.take_if(|_| is_purged).map(|counter| counter.stop(Signal::INT).exited(0));
    proxy.ktape(app.backup(&cassette)).succeeds();
    counter.map(|counter| counter.stop(Signal::INT).exited(0));
    app.restore(&cassette, "--all-groups");
    assert_eq!(kafka().committed(&app.id, &app.input).values().sum::<i64>(), 100);
    app
}

#[test]
fn work_that_a_backup_holds_beyond_its_offsets_is_undone() {
    let mut app = restored_ahead_of_its_group(false);
    app.count("--until now").succeeds().said(&["set back"]);
    assert_eq!(app.totals(), app.words_in_input());
    app.say(20);
    assert_eq!(app.count("--until now --json").succeeds().json()["words"], 100);
    assert_eq!(app.totals(), app.words_in_input());
}

#[test]
fn words_that_were_purged_during_a_backup_are_counted_at_least_once() {
    let app = restored_ahead_of_its_group(true);
    app.count("--until now").succeeds().said(&["may be counted twice"]);
    let totals = app.totals();
    assert!(app.words_in_input().iter().all(|(word, count)| totals[word] >= *count));
    assert_eq!(totals.values().sum::<i64>(), 5 * (150 + 50));
}

#[test]
fn a_backup_under_load_is_restored_to_exact_counts() {
    let (mut app, cassette) = (App::new(kafka(), 3, 2), Cassette::blank());
    let counter = app.count("").spawn();
    app.say(200);
    app.assert_exact();
    let mut recorder = kafka().ktape(app.backup(&cassette)).spawn();
    while !recorder.has_ended() {
        app.say(20);
    }
    recorder.wait().exited(0);
    counter.stop(Signal::INT).exited(0);
    app.restore(&cassette, "--all-groups");
    app.say(50);
    app.count("--until now").succeeds();
    assert_eq!(app.totals(), app.words_in_input());
}
