// A Phaseline service for Java 17, with no libraries: java Executor.java PORT
// It follows ../protocol.md, and checks the secret in PHASELINE_SECRET if that is set.

import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.*;
import java.io.IOException;
import java.math.BigDecimal;
import java.net.*;
import java.net.http.*;
import java.security.MessageDigest;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

public class Executor {
    // The skills

    /** Counts the words of the file `input.path`, and writes the count to count.txt under the variable `title`. */
    static Object countWords(Attempt attempt) throws InterruptedException {
        if (!(attempt.input("path") instanceof String path)) throw new NonRetryable("the input needs a path");
        var variables = (Map<?, ?>) Json.read(attempt.call("GET", attempt.text("varsUrl") + "?name=title", ""));
        Object title = variables.containsKey("title") ? variables.get("title") : "Words";
        long words = Pattern.compile("(?U)\\S+").matcher(attempt.call("GET", attempt.fileUrl(path), "")).results().count();
        attempt.call("PUT", attempt.fileUrl("count.txt"), title + ": " + words + "\n");
        return Map.of("words", words);
    }

    /** Takes `input.seconds` seconds, and reports each of them. */
    static Object countDown(Attempt attempt) throws InterruptedException {
        if (!(attempt.input("seconds") instanceof BigDecimal seconds) || seconds.scale() > 0) {
            throw new NonRetryable("the input needs a whole number of seconds");
        }
        for (long left = seconds.longValue(); left > 0; left--) {
            attempt.tell(Map.of("progress", Map.of("message", left + " to go", "data", Map.of("left", left))));
            attempt.pauseOneSecond();
        }
        return Map.of("seconds", seconds);
    }

    interface Work { Object run(Attempt attempt) throws Exception; }

    record Skill(Work work, boolean isLong) {}

    static final Map<String, Skill> SKILLS = Map.of(
            "count-words", new Skill(Executor::countWords, false),
            "count-down", new Skill(Executor::countDown, true));

    /** Trying again would fail in the same way. */
    static class NonRetryable extends RuntimeException {
        NonRetryable(String message) { super(message); }
    }

    // Calls to the orchestrator

    static final HttpClient CLIENT = HttpClient.newHttpClient();

    record Attempt(Map<?, ?> fields, CountDownLatch stop) {
        String text(String key) { return (String) fields.get(key); }

        Object input(String key) { return fields.get("input") instanceof Map<?, ?> input ? input.get(key) : null; }

        boolean isCancelled() { return stop.getCount() == 0; }

        void log(String what) { System.err.println(text("flowId") + ": " + text("skillId") + " " + what); }

        void pauseOneSecond() throws InterruptedException {
            if (stop.await(1, TimeUnit.SECONDS)) throw new CancellationException("the attempt no longer counts");
        }

        String fileUrl(String path) {
            String absolute = path.startsWith("/") ? path : text("home") + "/" + path;
            return text("filesUrl") + URLEncoder.encode(absolute, UTF_8).replace("+", "%20").replace("%2F", "/");
        }

        /** One request. Gives null if the orchestrator is away, and stops the attempt if it no longer counts. */
        HttpResponse<String> send(String method, String url, String body) {
            var request = HttpRequest.newBuilder(URI.create(url))
                    .method(method, HttpRequest.BodyPublishers.ofString(body))
                    .header("Authorization", "Bearer " + text("token"))
                    .timeout(Duration.ofSeconds(30));
            if (method.equals("POST")) request.header("Content-Type", "application/json");
            var answer = CLIENT.sendAsync(request.build(), HttpResponse.BodyHandlers.ofString())
                    .exceptionally(error -> null).join();
            if (answer == null || answer.statusCode() == 408 || answer.statusCode() == 429 || answer.statusCode() >= 500) return null;
            if (answer.statusCode() == 409) stop.countDown();
            return answer;
        }

        /** A message that is not stored, so the work does not wait for an orchestrator that is away. */
        void tell(Object message) { send("POST", text("callbackUrl"), Json.write(message)); }

        /** The same request every second until the orchestrator takes it. Gives the answer's text. */
        String call(String method, String url, String body) throws InterruptedException {
            HttpResponse<String> answer;
            while ((answer = send(method, url, body)) == null) pauseOneSecond();
            if (answer.statusCode() == 200) return answer.body();
            throw new NonRetryable(method + " " + url + " gave " + answer.statusCode() + ": " + answer.body());
        }
    }

    // Attempts

    static final Map<String, Attempt> RUNNING = new ConcurrentHashMap<>();
    static final ExecutorService THREADS = Executors.newCachedThreadPool();
    static final ScheduledExecutorService TIMER = Executors.newSingleThreadScheduledExecutor();

    static Object failure(String message, boolean retryable) {
        return Map.of("error", Map.of("message", message, "retryable", retryable));
    }

    static Object outcomeOf(Skill skill, Attempt attempt) {
        attempt.log("started");
        try {
            return Collections.singletonMap("result", skill.work.run(attempt));
        } catch (Exception error) {
            return error instanceof NonRetryable ? failure(error.getMessage(), false) : failure(error.toString(), true);
        } finally {
            attempt.log(attempt.isCancelled() ? "cancelled" : "ended");
        }
    }

    static void runInBackground(Skill skill, Attempt attempt) {
        long everyMs = ((Number) attempt.fields.get("heartbeatMs")).longValue();
        Runnable beat = () -> THREADS.execute(() -> attempt.tell(Map.of("heartbeat", true)));
        var heart = TIMER.scheduleAtFixedRate(beat, everyMs, everyMs, TimeUnit.MILLISECONDS);
        try {
            Object outcome = outcomeOf(skill, attempt);
            if (!attempt.isCancelled()) attempt.call("POST", attempt.text("callbackUrl"), Json.write(outcome));
        } catch (InterruptedException | RuntimeException error) {
            attempt.log("had its outcome refused: " + error.getMessage());
        } finally {
            heart.cancel(false);
            RUNNING.remove(attempt.text("token"));
        }
    }

    record Answer(int status, Object body) {}

    static Answer take(Attempt attempt) {
        Skill skill = SKILLS.get(attempt.text("skillId"));
        if (skill == null) return new Answer(200, failure("there is no skill " + attempt.text("skillId"), false));
        RUNNING.put(attempt.text("token"), attempt);
        if (skill.isLong) {
            THREADS.execute(() -> runInBackground(skill, attempt));
            return new Answer(202, null);
        }
        Object outcome = outcomeOf(skill, attempt);
        RUNNING.remove(attempt.text("token"));
        return new Answer(200, outcome);
    }

    // The three routes

    static boolean knowsSecret(HttpExchange exchange) {
        String secret = System.getenv().getOrDefault("PHASELINE_SECRET", "");
        String given = Objects.toString(exchange.getRequestHeaders().getFirst("Authorization"), "");
        return secret.isEmpty() || MessageDigest.isEqual(given.getBytes(UTF_8), ("Bearer " + secret).getBytes(UTF_8));
    }

    static Answer route(HttpExchange exchange) throws IOException {
        String line = exchange.getRequestMethod() + " " + exchange.getRequestURI().getPath();
        if (line.equals("GET /healthz")) return new Answer(200, Map.of("skills", SKILLS.keySet()));
        if (!knowsSecret(exchange)) return new Answer(401, Map.of("detail", "the secret is missing or wrong"));
        if (line.equals("POST /v1/attempts")) {
            var fields = (Map<?, ?>) Json.read(new String(exchange.getRequestBody().readAllBytes(), UTF_8));
            return take(new Attempt(fields, new CountDownLatch(1)));
        }
        if (!line.startsWith("DELETE /v1/attempts/")) return new Answer(404, Map.of("detail", "there is no such route"));
        Attempt attempt = RUNNING.get(line.substring("DELETE /v1/attempts/".length()));
        if (attempt != null) attempt.stop.countDown();
        return new Answer(204, null);
    }

    static void handle(HttpExchange exchange) throws IOException {
        Answer answer;
        try {
            answer = route(exchange);
        } catch (RuntimeException error) {
            answer = new Answer(400, Map.of("detail", error.toString()));
        }
        try (exchange) {
            byte[] body = answer.body == null ? null : Json.write(answer.body).getBytes(UTF_8);
            if (body != null) exchange.getResponseHeaders().set("Content-Type", "application/json");
            exchange.sendResponseHeaders(answer.status, body == null ? -1 : body.length);
            if (body != null) exchange.getResponseBody().write(body);
        }
    }

    public static void main(String[] arguments) throws IOException {
        if (arguments.length != 1) {
            System.err.println("usage: java Executor.java PORT");
            System.exit(2);
        }
        var server = HttpServer.create(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])), 0);
        server.createContext("/", Executor::handle);
        server.setExecutor(THREADS);
        server.start();
        System.out.println("http://127.0.0.1:" + server.getAddress().getPort());
    }

    /** Java has no JSON of its own, and this is enough for what the orchestrator sends. A real service uses a library. */
    static class Json {
        static final Pattern TOKEN = Pattern.compile("\"(?:[^\"\\\\]++|\\\\.)*+\"|[\\[\\]{}]|[^\\s,:\\[\\]{}\"]+");
        static final Pattern ESCAPE = Pattern.compile("\\\\(?:u(\\p{XDigit}{4})|(.))");
        static final Pattern SPECIAL = Pattern.compile("[\"\\\\\\x00-\\x1f]");

        static Object read(String text) {
            return read(new ArrayDeque<>(TOKEN.matcher(text).results().map(found -> found.group()).toList()));
        }

        static Object read(Deque<String> tokens) {
            String token = tokens.pop();
            if (token.equals("{")) {
                var map = new LinkedHashMap<Object, Object>();
                while (!tokens.element().equals("}")) map.put(read(tokens), read(tokens));
                tokens.pop();
                return map;
            }
            if (token.equals("[")) {
                var list = new ArrayList<Object>();
                while (!tokens.element().equals("]")) list.add(read(tokens));
                tokens.pop();
                return list;
            }
            return switch (token) {
                case "null" -> null;
                case "true", "false" -> Boolean.valueOf(token);
                default -> token.startsWith("\"") ? unquote(token) : new BigDecimal(token);
            };
        }

        static String unquote(String token) {
            return ESCAPE.matcher(token.substring(1, token.length() - 1)).replaceAll(found -> {
                char character = found.group(1) != null
                        ? (char) Integer.parseInt(found.group(1), 16)
                        : "\"\\/\b\f\n\r\t".charAt("\"\\/bfnrt".indexOf(found.group(2)));
                return "\\" + character; // The backslash makes a replacement literal.
            });
        }

        static String write(Object value) {
            if (value instanceof Map<?, ?> map) {
                return map.entrySet().stream().map(entry -> write(entry.getKey()) + ":" + write(entry.getValue()))
                        .collect(Collectors.joining(",", "{", "}"));
            }
            if (value instanceof Collection<?> list) {
                return list.stream().map(Json::write).collect(Collectors.joining(",", "[", "]"));
            }
            if (!(value instanceof String text)) return String.valueOf(value);
            return '"' + SPECIAL.matcher(text).replaceAll(found -> "\\\\u%04x".formatted((int) found.group().charAt(0))) + '"';
        }
    }
}
