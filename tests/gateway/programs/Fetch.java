import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

/** Fetches the test's site with the token. */
class Fetch {
    public static void main(String[] arguments) throws Exception {
        var request = HttpRequest.newBuilder(URI.create("https://api.test/")).header("Authorization", System.getenv("TOKEN"));
        System.out.print(HttpClient.newHttpClient().send(request.build(), BodyHandlers.ofString()).body());
    }
}
