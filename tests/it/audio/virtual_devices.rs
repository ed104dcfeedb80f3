//! A private PulseAudio, from `tools/virtual-audio`, with a microphone to speak into and speakers to listen to.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{assert_only, has_run};
use crate::support::{Folder, Ktape, output_of, project_path, wait_until};

const VARIABLES: [&str; 5] =
    ["PULSE_SERVER", "PULSE_COOKIE", "PULSE_CLIENTCONFIG", "ALSA_CONFIG_PATH", "VIRTUAL_AUDIO_PID"];

pub struct VirtualDevices {
    variables: Vec<(&'static str, String)>,
    /// The devices' format, as `pacat` takes it.
    format: [String; 3],
    /// Removes the devices when its stdin closes.
    server: Child,
    folder: Folder,
}

impl VirtualDevices {
    /// With devices in ktape's default format.
    pub fn new() -> Self {
        Self::with("s16le", 44_100, 1)
    }

    pub fn with(encoding: &str, sample_rate: u32, channels: u32) -> Self {
        let mut server = Command::new(project_path("tools/virtual-audio"))
            .args(["sh", "-c", &format!("printenv {}; cat", VARIABLES.join(" "))])
            .env("VIRTUAL_AUDIO_FORMAT", encoding)
            .env("VIRTUAL_AUDIO_RATE", sample_rate.to_string())
            .env("VIRTUAL_AUDIO_CHANNELS", channels.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
        let variables = VARIABLES.map(|name| (name, lines.next().expect("PulseAudio did not start").unwrap())).into();
        let format =
            [format!("--format={encoding}"), format!("--rate={sample_rate}"), format!("--channels={channels}")];
        Self { variables, format, server, folder: Folder::new() }
    }

    /// Gives a command these devices, and no others.
    pub fn wire(&self, ktape: Ktape) -> Ktape {
        self.variables.iter().fold(ktape, |ktape, (name, value)| ktape.env(name, value))
    }

    /// Speaks into the microphone, and returns when all has been said.
    pub fn speak(&self, pcm: &[u8]) {
        let file = self.folder.write("spoken.raw", pcm);
        output_of(
            self.tool("pacat").args(["--raw", "-d", "mic_feed", "--latency-msec=1000"]).args(&self.format).arg(file),
        );
    }

    /// Starts to listen to the speakers.
    pub fn listen(&self) -> Ear {
        let path = self.folder.path("heard.raw");
        let mut parec = self.tool("parec");
        parec.args(["--raw", "-d", "speakers.monitor", "--latency-msec=50"]).args(&self.format);
        let ear = Ear { parec: parec.stdout(File::create(&path).unwrap()).spawn().unwrap(), path };
        ear.wait_for_more(1);
        ear
    }

    /// Takes devices away: `module-remap-source` is the microphone, and `module-null-sink` all of them.
    pub fn unload(&self, module: &str) {
        output_of(self.tool("pactl").args(["unload-module", module]));
    }

    pub fn signal_server(&self, signal: Signal) {
        let pid = self.variables.last().unwrap().1.parse().unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
    }

    fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.envs(self.variables.iter().cloned());
        command
    }
}

impl Drop for VirtualDevices {
    fn drop(&mut self) {
        self.server.wait().ok(); // closes its stdin first
    }
}

/// A recording of the speakers.
pub struct Ear {
    parec: Child,
    path: String,
}

impl Ear {
    pub fn wait_for(&self, sound: &[u8]) {
        wait_until("the sound to be heard", || has_run(&fs::read(&self.path).unwrap(), sound));
    }

    /// All that the speakers have played up to now.
    pub fn heard(&self) -> Vec<u8> {
        self.wait_for_more(32 << 10);
        fs::read(&self.path).unwrap()
    }

    #[track_caller]
    pub fn assert_heard_only(&self, sound: &[u8]) {
        assert_only(&self.heard(), sound);
    }

    fn wait_for_more(&self, bytes: u64) {
        let length = || fs::metadata(&self.path).unwrap().len();
        let goal = length() + bytes;
        wait_until("the speakers' monitor", || length() >= goal);
    }
}

impl Drop for Ear {
    fn drop(&mut self) {
        self.parec.kill().ok();
        self.parec.wait().ok();
    }
}
