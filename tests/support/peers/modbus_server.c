/* A PLC on libmodbus, with the tests' register map: `modbus_server tcp PORT` or `modbus_server rtu DEVICE`.
 * It refuses every address past its small tables. Floats are packed manually, high word first. */
#include <modbus.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void put_float(uint16_t *high, uint16_t *low, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    *high = bits >> 16;
    *low = bits & 0xFFFF;
}

static void run_scan(uint16_t *inputs, const uint16_t *holding) {
    static int was_requested = 1;
    inputs[10]++;
    inputs[11] = holding[4] && (uint16_t)(inputs[10] - holding[3]) < 50 && (inputs[11] || !was_requested);
    was_requested = holding[4];
    if (inputs[11]) memcpy(inputs + 5, holding, 3 * sizeof *holding);
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    int tcp = !strcmp(arguments[1], "tcp"), listener = -1;
    modbus_t *link = tcp ? modbus_new_tcp("127.0.0.1", atoi(arguments[2]))
                         : modbus_new_rtu(arguments[2], 115200, 'N', 8, 1);
    modbus_mapping_t *map = modbus_mapping_new(4, 4, 24, 12);
    uint16_t *inputs = map->tab_input_registers, *holding = map->tab_registers;
    put_float(inputs, inputs + 1, 10);
    inputs[2] = 4000;
    put_float(inputs + 4, inputs + 3, 20);
    put_float(inputs + 5, inputs + 6, 5);
    inputs[7] = 11059;
    inputs[8] = 1 << 3;
    put_float(holding + 20, holding + 21, 12);
    map->tab_input_bits[0] = 1;
    modbus_set_slave(link, 1);
    if ((tcp ? listener = modbus_tcp_listen(link, 4) : modbus_connect(link)) < 0) return 1;
    puts("ready");
    fflush(stdout);
    for (uint8_t request[MODBUS_MAX_ADU_LENGTH];;) {
        if (tcp && modbus_tcp_accept(link, &listener) < 0) return 1;
        for (int size; (size = modbus_receive(link, request)) >= 0;) {
            run_scan(inputs, holding);
            if (size) modbus_reply(link, request, size, map);
        }
        if (!tcp) return 1;
        modbus_close(link);
    }
}
