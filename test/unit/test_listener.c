/* Taking a port, on loopback. */
#include <criterion/criterion.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/http/listener.h"
#include "test/unit/support/assert_error.h"

static const char LOOPBACK[] = "127.0.0.1";

static struct sockaddr_in bind_any_port(struct listener *listener)
{
    struct error err;
    struct sockaddr_in address = {0};
    socklen_t length = sizeof address;
    cr_assert(listener_bind(listener, LOOPBACK, 0, &err));
    cr_assert_eq(getsockname(listener->socket, (struct sockaddr *)&address, &length), 0);
    return address;
}

Test(listener, a_port_is_held_while_the_model_loads)
{
    struct listener first, second;
    struct error err;
    struct sockaddr_in address = bind_any_port(&first);
    cr_assert_not(listener_bind(&second, LOOPBACK, ntohs(address.sin_port), &err));
    assert_mentions(&err, "in use");
    cr_assert(listener_listen(&first, &err));
}

Test(listener, a_restart_takes_a_port_whose_connections_linger)
{
    struct listener first, second;
    struct error err;
    struct sockaddr_in address = bind_any_port(&first);
    cr_assert(listener_listen(&first, &err));
    int client = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert_eq(connect(client, (struct sockaddr *)&address, sizeof address), 0);
    cr_assert_eq(close(accept(first.socket, NULL, NULL)), 0);
    close(client);
    listener_close(&first);

    cr_assert(listener_bind(&second, LOOPBACK, ntohs(address.sin_port), &err), "%s", err.message);
    cr_assert(listener_listen(&second, &err), "%s", err.message);
}
