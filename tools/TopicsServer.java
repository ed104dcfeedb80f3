import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedOutputStream;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.Writer;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;

/**
 * Runs one verb for each connection. The caller sends a line of bootstrap servers, a line of words separated by tabs,
 * and the verb's input. It gets the verb's output, then a line that is "!done", or "!" and what failed.
 */
final class TopicsServer {
    static void serve() throws Exception {
        var listener = new ServerSocket(0, 64, InetAddress.getByName("127.0.0.1"));
        Topics.out().println(listener.getLocalPort());
        Topics.out().flush();
        new Thread(() -> accept(listener)).start();
        Topics.in().transferTo(Writer.nullWriter());
    }

    private static void accept(ServerSocket listener) {
        try {
            while (true) {
                var socket = listener.accept();
                new Thread(() -> answer(socket)).start();
            }
        } catch (IOException failure) {
            System.err.println(Topics.describe(failure));
            System.exit(1);
        }
    }

    private static void answer(Socket socket) {
        try (socket) {
            var in = new BufferedReader(new InputStreamReader(socket.getInputStream(), UTF_8));
            var out = new PrintStream(new BufferedOutputStream(socket.getOutputStream()), false, UTF_8);
            try {
                Topics.run(new Topics.Call(in.readLine(), in, out), in.readLine().split("\t"));
                out.println("!done");
            } catch (Exception failure) {
                out.println("!" + Topics.describe(failure));
            }
            out.flush();
            in.transferTo(Writer.nullWriter()); // closing on unread input would reset the connection, and lose the answer
        } catch (IOException callerLeft) {
            // Nobody is left to tell.
        }
    }
}
